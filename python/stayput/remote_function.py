"""Functions that run as tasks, and the decorator that makes them and actor classes."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload

from . import _calls, _native, _options, _pickling, _running, _session
from .actor import ActorClass

_DEFAULT_RETRIES = 3
# A larger function is fetched once by each worker, and not sent with each call.
_INLINE_LIMIT_BYTES = 8 << 10


class _Code:
    """A function as it is at its first call in a job, whatever its options."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._sent: tuple[_session.Session, dict[str, Any]] | None = None

    def header(self, session: _session.Session) -> dict[str, Any]:
        if self._sent is None or self._sent[0] is not session:
            pickled, beside = _pickling.dump(self.function)
            _calls.check_size(f"The remote function {self.name}", pickled)
            code: Any = pickled
            if beside or len(pickled) > _INLINE_LIMIT_BYTES:
                code = _native.put(_pickling.Pickled(pickled, beside))
            self._sent = session, {"key": os.urandom(12), "code": code}
            if beside:
                self._sent[1]["has_refs"] = True
        return self._sent[1]

    def __reduce__(self) -> tuple[Any, ...]:
        # The function may refer to this, so it comes afterwards, as state.
        return object.__new__, (_Code,), self.function

    def __setstate__(self, function: Callable[..., Any]) -> None:
        self.function, self._sent = function, None

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    @functools.cached_property
    def signature(self) -> _calls.Signature:
        # Only after unpickling, when the function is whole, can it be looked at.
        return _calls.Signature(_calls.parameters_of(self.function, False))


class RemoteFunction:
    """What `remote` makes of a function."""

    def __init__(self, code: _Code, options: dict[str, Any]) -> None:
        self._code, self._default_options = code, options
        self._prepared: tuple[Any, ...] = (None,)
        functools.update_wrapper(self, code.function, updated=())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": (None,)}

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"A task cannot be called directly; use {self._code.name}.remote()"
        )

    def options(self, **options: Any) -> "RemoteFunction":
        options = {**self._default_options, **options}
        checked = _options.checked(options, _options.TASK, "remote functions")
        return RemoteFunction(self._code, checked)

    def _prepare(self, session: _session.Session) -> tuple[Any, ...]:
        options, code = self._default_options, self._code
        yields = _calls.is_generator(code.function)
        by_default = 0 if yields else _DEFAULT_RETRIES
        retries = _options.limit(options.get("max_retries", by_default))
        needs, header = _options.placed(options, default_cpus=1)
        header |= _calls.header_for(options, yields, retries) | code.header(session)
        if max_calls := options.get("max_calls"):
            needs, header["max_calls"] = needs.may_be_last(), [code.name, max_calls]
        name = options.get("name") or code.name.rpartition(".")[2]
        return session, _native.Task(name, retries), needs, header

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        self._code.signature.check(args, kwargs)
        prepared, session = self._prepared, _session.current()
        if _running.inherited("env") or _running.inherited("captures"):
            prepared = self._prepare(session)
        elif prepared[0] is not session or "is_picked" in prepared[3]:
            prepared = self._prepared = self._prepare(session)
        _, task, needs, header = prepared
        if kwargs:
            header, args = _calls.with_names(header, args, kwargs)
        return _calls.results(
            header, task.call(needs, header, args, "stream" in header)
        )

    def _remote(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        return self.options(**options).remote(*args, **kwargs or {})


@overload
def remote(target: type, /) -> ActorClass: ...  # type: ignore[overload-overlap]
@overload
def remote(target: Callable[..., Any], /) -> RemoteFunction: ...
@overload
def remote(**options: Any) -> Callable[[Any], Any]: ...
def remote(*targets: Any, **options: Any) -> Any:
    """Makes a function a task, or a class an actor's, with options or without."""

    def decorate(target: Any) -> ActorClass | RemoteFunction:
        if isinstance(target, type):
            return ActorClass(
                target, _options.checked(options, _options.ACTOR, "actors")
            )
        if not callable(target) or isinstance(target, ActorClass | RemoteFunction):
            raise TypeError("remote() must be applied to either a function or a class")
        if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target):
            raise ValueError(
                "a task cannot be async; call asyncio.run() in a plain one"
            )
        checked = _options.checked(options, _options.TASK, "remote functions")
        return RemoteFunction(_Code(target), checked)

    if len(targets) + bool(options) != 1:
        raise AssertionError(
            "remote is applied either with no parentheses, or with options by name, "
            "as in @remote(num_cpus=2)"
        )
    return decorate(*targets) if targets else decorate
