"""What calls to tasks and to methods share: their signatures, headers and results.

A call's *header* is a dict that tells the worker how to run it.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from . import _options
from ._objects import ObjectRefGenerator

# Each parameter's name and kind, and whether it has a default.
Parameters = tuple[tuple[str, int, bool], ...]
_ANY: Parameters = (
    ("args", inspect.Parameter.VAR_POSITIONAL, False),
    ("kwargs", inspect.Parameter.VAR_KEYWORD, False),
)
_CODE_LIMIT_BYTES = 95 << 20


def parameters_of(function: Callable[..., Any], has_self: bool) -> Parameters:
    try:
        found = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return _ANY
    if has_self and found and found[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
        del found[0]
    return tuple((it.name, int(it.kind), it.default is not it.empty) for it in found)


def is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class Signature:
    """Refuses arguments that do not fit, before they are sent."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._fitting: set[Any] = set()

    def check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self._fitting:
            new: Any = inspect.Parameter
            parameters = [
                new(name, kind, default=None if has_default else new.empty)
                for name, kind, has_default in self._parameters
            ]
            inspect.Signature(parameters).bind(*args, **kwargs)
            if len(self._fitting) < 100:
                self._fitting.add(shape)


def check_size(what: str, pickled: bytes) -> None:
    if len(pickled) > _CODE_LIMIT_BYTES:
        raise ValueError(
            f"{what} is too large ({len(pickled) >> 20} MiB, and the limit is "
            f"{_CODE_LIMIT_BYTES >> 20}); pass what it captures as an argument"
        )


def header_for(
    options: Mapping[str, Any], yields: bool, retries: int
) -> dict[str, Any]:
    header: dict[str, Any] = {}
    returns = options.get("num_returns", "streaming" if yields else 1)
    if returns == "streaming":
        if not yields:
            raise ValueError("num_returns='streaming' is only for generators")
        ahead = options.get("_generator_backpressure_num_objects", -1)
        header["stream"] = _options.limit(ahead)
    elif returns != 1:
        header["returns"] = returns
    if retries and (which := options.get("retry_exceptions")):
        classes = (Exception,) if which is True else tuple(which)
        header["retry"] = [retries, cloudpickle.dumps(classes)]
    if "stream" in header and (retries or options.get("retry_exceptions")):
        raise NotImplementedError(
            "a generator cannot be retried, since it would yield its items again; "
            "leave out max_retries, max_task_retries and retry_exceptions"
        )
    return header


def with_names(
    header: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Arguments by name go after the others, and their names in the header."""
    return {**header, "names": list(kwargs)}, (*args, *kwargs.values())


def results(header: Mapping[str, Any], submitted: Any) -> Any:
    """What `remote` returns."""
    if "stream" in header:
        return ObjectRefGenerator(submitted)
    count = header.get("returns", 1)
    return submitted if count == 1 else submitted._split(count) if count else None
