"""What calls and waits raise. The classes have Ray's names."""

import contextlib
import functools
import pickle
import re
from typing import Any


class RayError(Exception):
    """The base of all of these."""


class RayTaskError(RayError):
    """A task or a method raised `cause`. This is of that one's class too."""

    def __init__(
        self, function_name: str, traceback_str: str, cause: BaseException
    ) -> None:
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.function_name} failed:\n{self.traceback_str}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.cause!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _task_error, (self.function_name, self.traceback_str, self.cause)

    def as_instanceof_cause(self) -> "RayTaskError":
        """The same error, which an `except` for the cause's class catches."""
        cause = self.cause
        if isinstance(self, type(cause)) or _is_signal(cause):
            return self
        try:
            kind: type = type(cause)
            both = _class_of_both(kind)
            is_group = type(cause).__name__ == "ExceptionGroup"
            error: RayTaskError = both.__new__(both, *cause.args if is_group else ())
        except TypeError:
            return self
        # A built-in class keeps attributes such as errno outside its __dict__.
        for name in dir(cause):
            if not name.startswith("__") and not callable(getattr(both, name, None)):
                with contextlib.suppress(Exception):
                    setattr(error, name, getattr(cause, name))
        vars(error).update(vars(self))
        return error


def _is_signal(error: BaseException) -> bool:
    """Whether it would end the caller's loop, coroutine or process, if raised there."""
    if isinstance(error, Exception):
        return isinstance(error, StopIteration | StopAsyncIteration)
    bases = type(error).__mro__[:-2]
    return any(it.__module__ in ("builtins", "asyncio.exceptions") for it in bases)


@functools.lru_cache(maxsize=256)
def _class_of_both(cause: type) -> Any:
    return type(f"RayTaskError({cause.__name__})", (RayTaskError, cause), {})


def _task_error(name: str, traceback: str, cause: BaseException) -> RayTaskError:
    return RayTaskError(name, traceback, cause).as_instanceof_cause()


class RayActorError(RayError):
    """An actor cannot run the call."""


class ActorDiedError(RayActorError):
    """The actor has ended, or could not be constructed."""


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached for now."""


class WorkerCrashedError(RayError):
    """A task's process died, and no retry is left."""


class OutOfMemoryError(ActorDiedError, WorkerCrashedError):
    """The kernel killed the process for lack of memory."""


class TaskCancelledError(RayError):
    """The call was cancelled. What is raised is a `RayTaskError` too."""


class GetTimeoutError(RayError, TimeoutError):
    """The value did not come in time."""


class ObjectLostError(RayError):
    """The value can no longer be had."""


# Ray tells these causes apart.
ObjectFreedError = ObjectFetchTimedOutError = ObjectLostError
ObjectReconstructionFailedError = OwnerDiedError = ObjectLostError


class PendingCallsLimitExceeded(RayError):
    """The caller has `max_pending_calls` unfinished calls to this method."""


class TaskUnschedulableError(RayError):
    """No node could ever run the task."""


class ActorUnschedulableError(RayError, ValueError):
    """No node could ever hold the actor, or another has its name."""


class TaskPlacementGroupRemoved(RayError, ValueError):
    """The placement group is gone."""


ActorPlacementGroupRemoved = TaskPlacementGroupRemoved


class RaySystemError(RayError):
    """The runtime has failed, or has shut down."""


class VersionError(RayError):
    """A weight sync cannot be done."""


_CLASSES: dict[str, type[Exception]] = {
    "out of memory": OutOfMemoryError,
    "died": ActorDiedError,
    "unreachable": ActorUnavailableError,
    "lost": ObjectLostError,
    "full": PendingCallsLimitExceeded,
    "unplaced": ActorUnschedulableError,
    "usage": ValueError,
    "version": VersionError,
    "other": RaySystemError,
}
# The runtime's names for a task, for its worker, and for it on that worker.
_TASK = re.compile(r"^task[ #]|@task#")


def _to_exception(
    kind: str, message: str, detail: str, pickled: bytes | None
) -> BaseException:
    """The exception for an error of the runtime's. `detail` names who failed."""
    if kind == "raised":
        cause: BaseException = RayError(message)
        # This process may lack the class, and then has the traceback alone.
        with contextlib.suppress(Exception):
            cause = pickle.loads(pickled or b"")
        return _task_error(detail, message, cause)
    if kind == "cancelled":
        return _task_error("a call", message, TaskCancelledError(message))
    if _TASK.search(detail) and kind in ("died", "unplaced"):
        return (WorkerCrashedError if kind == "died" else TaskUnschedulableError)(
            message
        )
    return _CLASSES[kind](message)
