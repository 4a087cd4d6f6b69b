"""Waiting for refs without blocking: one thread calls back as each is ready."""

import functools
import itertools
import threading
import traceback
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from . import _native
from ._native import ObjectRef, Stream

_callbacks: dict[int, Callable[[], None]] = {}
_numbers = itertools.count()


def _call_back(waits: _native.Waits) -> None:
    while True:
        try:
            _callbacks.pop(waits.next())()
        except Exception:
            traceback.print_exc()


@functools.cache
def _waits() -> _native.Waits:
    waits = _native.Waits()
    name = "stayput-waits"
    threading.Thread(target=_call_back, args=(waits,), name=name, daemon=True).start()
    return waits


def when_ready(item: ObjectRef[Any] | Stream, take: Callable[[], Any]) -> Future[Any]:
    """The result of `take`, which is called once it need not wait for `item`."""
    future: Future[Any] = Future()

    def finish() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(take())
            except Exception as error:
                future.set_exception(error.with_traceback(None))

    number = next(_numbers)
    _callbacks[number] = finish
    _waits().add(item, number)
    return future


def future_of(ref: ObjectRef[Any]) -> Future[Any]:
    return when_ready(ref, lambda: (_native.get([ref], None) or [None])[0])


def await_ref(ref: ObjectRef[Any]) -> Generator[Any, None, Any]:
    import asyncio

    return asyncio.wrap_future(future_of(ref)).__await__()


def on_completed(ref: ObjectRef[Any], callback: Callable[[Any], None]) -> None:
    def call(future: Future[Any]) -> None:
        error = future.exception()
        try:
            callback(future.result() if error is None else error)
        except Exception:
            traceback.print_exc()

    future_of(ref).add_done_callback(call)
