"""With this folder on the path, `ray` and each `ray.NAME` are Stayput's modules."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def _ours(name: str) -> str:
    return "stayput" + name.removeprefix("ray")


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith("ray."):
            return None
        if importlib.util.find_spec(_ours(name)) is None:
            raise ModuleNotFoundError(f"Stayput does not support {name}", name=name)
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


sys.meta_path.insert(0, _Alias())
importlib.import_module("stayput")
# To import one later would set it on its package, in place of a function of that name.
for _name, _module in sys.modules.copy().items():
    if _name.partition(".")[0] == "stayput":
        sys.modules["ray" + _name.removeprefix("stayput")] = _module
