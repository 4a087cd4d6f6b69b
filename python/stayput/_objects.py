"""Making, reading, waiting for and cancelling refs."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

from . import _native, _options, _session
from ._native import ObjectRef, Stream
from .exceptions import GetTimeoutError

T = TypeVar("T")


class ObjectRefGenerator:
    """The refs that a generator yields. If it raises, the last ref holds that error.

    Dropping this cancels the generator.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> "ObjectRefGenerator":
        return self

    def __next__(self) -> ObjectRef[Any]:
        if (ref := self._stream.next()) is None:
            raise StopIteration
        return ref

    def __aiter__(self) -> "ObjectRefGenerator":
        return self

    async def __anext__(self) -> ObjectRef[Any]:
        import asyncio

        from ._futures import when_ready

        await asyncio.wrap_future(when_ready(self._stream, lambda: None))
        if (ref := self._stream.next()) is None:
            raise StopAsyncIteration
        return ref

    def completed(self) -> ObjectRef[None]:
        """A ref that is ready when the generator has ended."""
        return self._stream.call

    def next_ready(self) -> bool:
        return bool(_native.wait([self._stream], 1, 0)) and not self._stream.has_ended()

    def is_finished(self) -> bool:
        return bool(_native.wait([self._stream], 1, 0)) and self._stream.has_ended()

    def __reduce__(self) -> Any:
        raise TypeError("a generator cannot be sent; send the refs that it yields")


def put(value: T, *, _tensor_transport: str | None = None) -> ObjectRef[T]:
    """Publishes a value from this process, which keeps it while it has a ref."""
    if isinstance(value, ObjectRef):
        raise TypeError("put() got an ObjectRef; to nest one, put it in a list")
    _options.check_transport(_tensor_transport)
    _session.current()
    return _native.put(value)


@overload
def get(refs: ObjectRef[T], *, timeout: float | None = ...) -> T: ...
@overload
def get(refs: Sequence[ObjectRef[T]], *, timeout: float | None = ...) -> list[T]: ...
def get(
    refs: Any, *, timeout: float | None = None, _use_object_store: bool = False
) -> Any:
    """The value of a ref, or those of a list of refs."""
    is_one = type(refs) is ObjectRef
    if not is_one:
        if isinstance(refs, ObjectRefGenerator):
            return refs
        if not isinstance(refs, list) or any(type(it) is not ObjectRef for it in refs):
            raise ValueError(
                "'object_refs' must either be an ObjectRef or a list of ObjectRefs, "
                f"and get() got this {type(refs).__name__}"
            )
    values = _native.get([refs] if is_one else refs, timeout)
    if values is None:
        raise GetTimeoutError(f"get() has waited for {timeout} s")
    return values[0] if is_one else values


def wait(
    ray_waitables: list[Any],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[Any], list[Any]]:
    """Up to `num_returns` refs or generators that are ready, and the rest, in order.

    No tensor moves until it is read, whatever `fetch_local` is.
    """
    items = ray_waitables
    if not isinstance(items, list) or not all(
        isinstance(it, ObjectRef | ObjectRefGenerator) for it in items
    ):
        raise TypeError("wait() expected a list of ObjectRef or ObjectRefGenerator")
    if not items:
        return [], []
    if len(set(items)) < len(items):
        raise ValueError("wait() requires a list of unique refs")
    if not 0 < num_returns <= len(items):
        raise ValueError(f"num_returns is {num_returns}, and must be 1 to {len(items)}")
    natives = [it if type(it) is ObjectRef else it._stream for it in items]
    ready = _native.wait(natives, num_returns, timeout)[:num_returns]
    rest = items.copy()
    return [rest.pop(at) for at in reversed(ready)][::-1], rest


def cancel(ref: Any, *, force: bool = False, recursive: bool = True) -> None:
    """Fails a call with `TaskCancelledError`, unless it has ended.

    A running task gets `KeyboardInterrupt`, and a coroutine is cancelled. With `force`,
    a task's process is killed. With `recursive`, so are the calls that it waits for.
    """
    if isinstance(ref, ObjectRefGenerator):
        ref = ref.completed()
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"cancel() takes an ObjectRef, not a {type(ref).__name__}")
    ref._cancel(force, recursive)
