"""Ray's Direct Transport. Every tensor travels so here, with no call needed."""

import time
from typing import Any

from .. import _tensors
from . import collective

__all__ = ["collective", "wait_tensor_freed"]

_POLL_SECONDS = 0.001


def wait_tensor_freed(tensor: Any, timeout: float | None = None) -> None:
    """Waits until no ref and no reader uses this tensor's memory, so it may be written.

    Only one of `empty` or `mem_pool` can be in use. Any other was copied when sent.
    """
    start = time.monotonic()
    while _tensors.is_shared(tensor):
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimeoutError(f"the tensor is still in use after {timeout} s")
        time.sleep(_POLL_SECONDS)
