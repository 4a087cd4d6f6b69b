"""The variables and the files that workers get."""

import os
from collections.abc import Mapping
from typing import Any

_FIELDS = ("env_vars", "working_dir", "py_modules", "excludes")


class RuntimeEnv(dict[str, Any]):
    """`env_vars`, and for a whole job `working_dir`, `py_modules` and `excludes`."""

    def __init__(self, **fields: Any) -> None:
        super().__init__({k: v for k, v in fields.items() if v is not None})
        for name in self.keys() - _FIELDS:
            raise NotImplementedError(
                f"runtime_env's {name!r} is not supported, only {', '.join(_FIELDS)}; "
                "install packages on each node"
            )
        variables = self.get("env_vars", {})
        if not isinstance(variables, Mapping) or not all(
            isinstance(text, str) for pair in variables.items() for text in pair
        ):
            raise TypeError("runtime_env's 'env_vars' must be a dict of str to str")
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name!r} cannot be set to {value!r}")

    def env_vars(self) -> dict[str, str]:
        """Each `${NAME}` in a value is replaced by this process's variable."""
        variables = self.get("env_vars", {}).items()
        return {k: os.path.expandvars(v) if "${" in v else v for k, v in variables}

    def to_dict(self) -> dict[str, Any]:
        return dict(self)
