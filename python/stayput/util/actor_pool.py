"""A fixed set of actors that share out work."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._objects import get, wait

Submit = Callable[[Any, Any], Any]


class ActorPool:
    """Each actor has one call at a time. `fn(actor, value)` makes a call."""

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle = list(actors)
        # Each call's ref with its actor, in the order of their submission.
        self._running: dict[Any, Any] = {}
        self._waiting: collections.deque[tuple[Submit, Any]] = collections.deque()

    def submit(self, fn: Submit, value: Any) -> None:
        self._waiting.append((fn, value))
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            fn, value = self._waiting.popleft()
            made = fn(self._idle[-1], value)
            self._running[tuple(made) if isinstance(made, list) else made] = (
                self._idle.pop()
            )

    def has_next(self) -> bool:
        return bool(self._running)

    def _take(self, calls: list[Any], timeout: float | None, ignore: bool) -> Any:
        if not calls:
            raise StopIteration("No more results to get")
        by_ref = {it[0] if isinstance(it, tuple) else it: it for it in calls}
        ready, _ = wait(list(by_ref), timeout=timeout)
        if ready or ignore:
            call = by_ref[ready[0]] if ready else calls[0]
            self.push(self._running.pop(call))
            if ready:
                return get(list(call) if isinstance(call, tuple) else call)
        ignored = ". The task has been ignored." if ignore else ""
        raise TimeoutError(f"Timed out waiting for result{ignored}")

    def get_next(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """The result of the oldest call."""
        return self._take(list(self._running)[:1], timeout, ignore_if_timedout)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """The result of any call that has ended."""
        return self._take(list(self._running), timeout, ignore_if_timedout)

    def _map(self, fn: Submit, values: Iterable[Any], take: Any) -> Iterator[Any]:
        # Earlier calls' results are no part of this map.
        while self._running:
            self.push(self._running.pop(next(iter(self._running))))
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self.has_next():
                yield take()

        return results()

    def map(self, fn: Submit, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Submit, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next_unordered)

    def has_free(self) -> bool:
        return bool(self._idle)

    def pop_idle(self) -> Any:
        return self._idle.pop() if self._idle else None

    def push(self, actor: Any) -> None:
        if actor in self._idle or actor in self._running.values():
            raise ValueError("Actor already belongs to current ActorPool")
        self._idle.append(actor)
        self._dispatch()
