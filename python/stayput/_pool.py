"""A pool of PyTorch's GPU memory that lies in the runtime's arenas."""

import functools
import weakref
from typing import Any

from . import _native


class _Keeper:
    """Keeps PyTorch from reusing a block that others may be reading."""

    def __init__(self, storage: Any) -> None:
        self.storage = storage


# By the address of the block.
_keepers: weakref.WeakValueDictionary[int, _Keeper] = weakref.WeakValueDictionary()


# It is never dropped, since PyTorch's pools only point to it.
@functools.cache
def _allocator() -> Any:
    from torch.cuda.memory import CUDAPluggableAllocator

    names = "stayput_pool_allocate", "stayput_pool_free"
    return CUDAPluggableAllocator(_native.__file__, *names).allocator()


def mem_pool() -> Any:
    """A new `torch.cuda.MemPool`, whose tensors are published with no copy.

    Readers see that memory itself. Once a tensor is sent, call
    `experimental.wait_tensor_freed` before writing to it again.
    """
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("mem_pool() needs a GPU; on the host, use stayput.empty()")
    return torch.cuda.MemPool(_allocator())


def share(value: Any, dtype: str, shape: list[int]) -> _native.Tensor | None:
    """A contiguous tensor's own memory, if that is in such a pool."""
    if not (value.is_cuda and _native.is_in_pool(value.data_ptr())):
        return None
    storage = value.untyped_storage()
    keeper = _keepers.setdefault(storage.data_ptr(), _Keeper(storage))
    return _native.part_of_pool(value.data_ptr(), value.nbytes, dtype, shape, keeper)


def is_shared(value: Any) -> bool:
    return value.untyped_storage().data_ptr() in _keepers
