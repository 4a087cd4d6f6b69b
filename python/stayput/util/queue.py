"""A first-in, first-out queue that any process of a job can use."""

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

from .._objects import get, wait
from ..actor import kill
from ..remote_function import remote


class Empty(queue.Empty):
    pass


class Full(queue.Full):
    pass


class QueueActor:
    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def qsize(self) -> int:
        return self._items.qsize()

    def empty(self) -> bool:
        return self._items.empty()

    def full(self) -> bool:
        return self._items.full()

    async def put(self, item: Any, timeout: float | None) -> None:
        if not self._items.full():
            return self._items.put_nowait(item)
        try:
            await asyncio.wait_for(self._items.put(item), timeout)
        except asyncio.TimeoutError:
            raise Full from None

    async def get(self, timeout: float | None) -> Any:
        if not self._items.empty():
            return self._items.get_nowait()
        try:
            return await asyncio.wait_for(self._items.get(), timeout)
        except asyncio.TimeoutError:
            raise Empty from None

    def put_batch(self, items: list[Any]) -> None:
        size, limit = self.qsize(), self._items.maxsize
        if 0 < limit < size + len(items):
            raise Full(f"Cannot add {len(items)} items to {size}; maxsize is {limit}")
        for item in items:
            self._items.put_nowait(item)

    def get_batch(self, count: int) -> list[Any]:
        if count > self.qsize():
            raise Empty(f"Cannot get {count} items from a queue of {self.qsize()}")
        return [self._items.get_nowait() for _ in range(count)]


def _patience(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None and timeout < 0:
        raise ValueError("'timeout' must be a non-negative number")
    return timeout if block else 0


class Queue:
    """Like `queue.Queue`. An actor keeps the items."""

    def __init__(
        self, maxsize: int = 0, actor_options: dict[str, Any] | None = None
    ) -> None:
        self.maxsize = maxsize
        self.actor: Any = (
            remote(QueueActor).options(**actor_options or {}).remote(maxsize)
        )

    def qsize(self) -> int:
        return int(get(self.actor.qsize.remote()))

    size = __len__ = qsize

    def empty(self) -> bool:
        return bool(get(self.actor.empty.remote()))

    def full(self) -> bool:
        return bool(get(self.actor.full.remote()))

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        get(self.actor.put.remote(item, _patience(block, timeout)))

    async def put_async(
        self, item: Any, block: bool = True, timeout: float | None = None
    ) -> None:
        await self.actor.put.remote(item, _patience(block, timeout))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return get(self.actor.get.remote(_patience(block, timeout)))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return await self.actor.get.remote(_patience(block, timeout))

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        if not isinstance(items, list):
            raise TypeError("Argument 'items' must be a list")
        get(self.actor.put_batch.remote(items))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        if not isinstance(num_items, int):
            raise TypeError("Argument 'num_items' must be an int")
        if num_items < 0:
            raise ValueError("'num_items' must be nonnegative")
        return list(get(self.actor.get_batch.remote(num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        if self.actor is not None:
            if not force:
                wait([self.actor.__ray_terminate__.remote()], timeout=grace_period_s)
            kill(self.actor)
        self.actor = None
