"""One call in a worker: its arguments, its retries, and its value or its error."""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle

from . import _native, _running, _session
from ._native import Call
from .exceptions import RayError, RayTaskError

# The runtime cuts an error's text at 16 KiB, and a traceback's end says the most.
_TRACEBACK_LIMIT_BYTES = 15 << 10
# It carries 64 KiB of an error's value.
_PICKLE_LIMIT_BYTES = 63 << 10
_PACKAGE = os.path.dirname(__file__)  # noqa: PTH120


class LoadError(RuntimeError):
    """A worker cannot unpickle a function, a class or an argument."""


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Says how this node's packages differ from the driver's, if unpickling fails."""
    try:
        yield
    except RayError:
        raise
    except Exception as error:
        raise _load_error(error) from error


def _load_error(error: Exception) -> LoadError:
    theirs = _session.current().job.get("packages", {})
    ours = _session.package_versions()
    if isinstance(error, ModuleNotFoundError) and error.name:
        ours.setdefault(error.name, "none")
    differences = "".join(
        f"; it has {name} {ours[name]} where the driver has {theirs[name]}"
        for name in sorted(ours.keys() & theirs.keys())
        if ours[name] != theirs[name]
    )
    return LoadError(
        f"{sys.executable} on node {_native.surroundings()[2]} cannot load the call: "
        f"{error!r}{differences}. Install the same packages there, or name your own "
        "modules in runtime_env's working_dir or py_modules"
    )


def split(
    values: list[Any], header: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments by position, and those by name."""
    if not (names := header.get("names")):
        return values, {}
    first = len(values) - len(names)
    return values[:first], dict(zip(names, values[first:], strict=True))


def arguments(
    call: Call, header: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    try:
        return split(call.arguments(), header)
    except Exception as error:
        raise _load_error(error) from error


def may_retry(header: Mapping[str, Any], error: Exception, tries: int) -> bool:
    retries, classes = header.get("retry", (0, b""))
    return tries <= retries and isinstance(error, pickle.loads(classes))


def finish(call: Call, header: Mapping[str, Any], value: Any) -> None:
    count = header.get("returns", 1)
    if count < 2:
        return call.finish(value if count else None)
    values = list(value)
    if len(values) != count:
        raise ValueError(
            f"it returned {len(values)} values, and num_returns is {count}"
        )
    call.finish_several(values)


def run(call: Call, header: dict[str, Any], function: Callable[..., Any]) -> None:
    """Runs a function to its end on this thread."""
    token = _running.call.set((header, call.id))
    try:
        if "stream" in header:
            return _stream(call, header, function)
        tries = 0
        while True:
            args, kwargs = arguments(call, header)
            try:
                value = function(*args, **kwargs)
            except Exception as error:
                tries += 1
                if not may_retry(header, error, tries) or _native.is_cancelled():
                    raise
            else:
                return finish(call, header, value) if header else call.finish(value)
    finally:
        _running.call.reset(token)


def _stream(call: Call, header: dict[str, Any], function: Callable[..., Any]) -> None:
    call.open_stream(header["stream"])
    args, kwargs = arguments(call, header)
    items = function(*args, **kwargs)
    with contextlib.closing(items):
        for item in items:
            call.send(item)
            del item
    call.finish(None)


def fail(call: Call, error: BaseException) -> None:
    if isinstance(error, SystemExit):
        sys.stdout.flush()
        os._exit(error.code if isinstance(error.code, int) else int(bool(error.code)))
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    kept = text.encode(errors="backslashreplace")[-_TRACEBACK_LIMIT_BYTES:]
    cause = error.cause if isinstance(error, RayTaskError) else error
    call.fail(kept.decode(errors="ignore"), _pickled(cause))


class _Unconstructed:
    """An exception that arrives with no call to its constructor."""

    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, self._parts


def _rebuilt(cls: Any, args: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(fields)
    return error


def _pickled(error: BaseException) -> bytes:
    """As much of it as can travel: all, or its fields, or its class, or nothing."""
    for form in (
        lambda: error,
        lambda: _Unconstructed(type(error), error.args, vars(error)),
        lambda: _Unconstructed(type(error), (str(error)[:1000],), {}),
    ):
        with contextlib.suppress(Exception):
            pickled: bytes = cloudpickle.dumps(form())
            if len(pickled) <= _PICKLE_LIMIT_BYTES:
                pickle.loads(pickled)
                return pickled
    return b""
