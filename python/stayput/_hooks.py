"""The functions that the native half calls."""

import dataclasses
import enum
import os
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from ._futures import await_ref, future_of, on_completed
from ._handles import ActorHandle, from_handle
from ._pickling import dump, load
from ._tensors import is_plain as is_plain_tensor
from ._tensors import publish_all as publish_tensors
from ._tensors import to_library as from_tensor
from .exceptions import _to_exception as to_exception

__all__ = [
    "await_ref",
    "dump",
    "for_rust",
    "from_handle",
    "from_tensor",
    "future_of",
    "is_plain_tensor",
    "load",
    "on_completed",
    "publish_tensors",
    "stack_of",
    "to_exception",
]


def for_rust(value: Any) -> Any:
    """A plainer form of a value that a Rust actor is to read."""
    if isinstance(value, ActorHandle):
        return value._stayput_native
    if isinstance(value, enum.Enum):
        return value.name
    if dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    kind = type(value)
    if kind.__module__ == "numpy" and value.shape == ():
        return value.item()
    if kind.__module__ == "torch.nn.parameter":
        return value.data
    raise TypeError(
        f"Rust has no form for this {kind.__name__}; send numbers of 64 bits, text, "
        "bytes, lists, dicts, dataclasses, refs, handles and tensors"
    )


def stack_of(thread: int) -> list[str]:
    """The frames of the method that a thread runs, innermost first."""
    frames: list[str] = []
    for frame, line in traceback.walk_stack(sys._current_frames()[thread]):
        if frame.f_globals.get("__name__") in ("stayput._outcomes", "stayput._hosts"):
            return frames
        frames.append(f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{line}")
    return []
