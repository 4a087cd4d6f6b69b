"""An async actor's event loops: one for each concurrency group, on a thread each."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from . import _options, _outcomes, _running
from ._native import Call
from .actor import ActorExit


class Loops:
    def __init__(self, fail: Callable[[Call, BaseException], None]) -> None:
        self._fail = fail
        self._loops: dict[str | None, asyncio.AbstractEventLoop] = {}
        self._tasks: dict[Call, asyncio.Task[None]] = {}
        self._has_exited = False

    def _loop(self, group: str | None) -> asyncio.AbstractEventLoop:
        # Only its own lane's thread asks for a group's.
        if group not in self._loops:
            loop = self._loops[group] = asyncio.new_event_loop()

            def run() -> None:
                asyncio.set_event_loop(loop)
                loop.run_forever()

            threading.Thread(target=run, name=f"loop {group}", daemon=True).start()
        return self._loops[group]

    def await_now(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop(None)).result()

    def run_now(self, function: Callable[[], None]) -> None:
        """Runs a function on the default loop, and waits for it."""

        async def run() -> BaseException | None:
            try:
                function()
            except BaseException as error:
                return error
            return None

        if (error := self.await_now(run())) is not None:
            raise error

    def start(
        self, group: str | None, call: Call, header: dict[str, Any], method: Any
    ) -> None:
        loop = self._loop(group)

        def begin() -> None:
            task = self._tasks[call] = loop.create_task(self._run(call, header, method))
            task.add_done_callback(lambda _: self._end(call))

        call.on_cancel(lambda: loop.call_soon_threadsafe(self._cancel, call))
        loop.call_soon_threadsafe(begin, context=contextvars.Context())

    def _cancel(self, call: Call) -> None:
        if task := self._tasks.get(call):
            task.cancel()

    def _end(self, call: Call) -> None:
        if self._tasks.pop(call).cancelled():
            self._fail(
                call, ActorExit() if self._has_exited else asyncio.CancelledError()
            )

    def cancel_all(self) -> None:
        self._has_exited = True
        for task in self._tasks.copy().values():
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def _run(self, call: Call, header: dict[str, Any], method: Any) -> None:
        _running.call.set((header, call.id))
        try:
            if self._has_exited:
                raise ActorExit
            await (_stream if "stream" in header else _call)(call, header, method)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self._fail(call, error)


async def _call(call: Call, header: dict[str, Any], method: Any) -> None:
    tries = 0
    while True:
        args, kwargs = _outcomes.arguments(call, header)
        try:
            value = method(*args, **kwargs)
            if inspect.iscoroutine(value):
                value = await value
            elif inspect.isasyncgen(value):
                value = [item async for item in value]
        except Exception as error:
            tries += 1
            if not _outcomes.may_retry(header, error, tries):
                raise
        else:
            return _outcomes.finish(call, header, value)


async def _stream(call: Call, header: dict[str, Any], method: Any) -> None:
    async def send(item: Any) -> None:
        if header["stream"] == _options.UNLIMITED:
            call.send(item)
        else:
            await asyncio.to_thread(call.send, item)

    call.open_stream(header["stream"])
    args, kwargs = _outcomes.arguments(call, header)
    items = method(*args, **kwargs)
    if inspect.isasyncgen(items):
        async with contextlib.aclosing(items):
            async for item in items:
                await send(item)
    else:
        for item in items:
            await send(item)
    call.finish(None)
