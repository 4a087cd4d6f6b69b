"""What this worker runs: its actor, and the call of this thread or coroutine."""

import contextvars
from collections.abc import Callable
from typing import Any

# The header of the running call, and its id.
call: contextvars.ContextVar[tuple[dict[str, Any], str] | None]
call = contextvars.ContextVar("call", default=None)
# The header of the actor's constructor.
actor: dict[str, Any] | None = None
# Has the actor take no more calls, and stop.
exit_actor: Callable[[], None] | None = None
gpu_ids: list[str] = []


def inherited(key: str) -> Any:
    """A part of what the running task, or else this actor, was started with."""
    running = call.get()
    return (actor if actor is not None else running[0] if running else {}).get(key)
