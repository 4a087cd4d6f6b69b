"""PyTorch's and NumPy's tensors as the runtime's, and back.

Neither library is imported until one of its tensors is met.
"""

import ctypes
import functools
import importlib.util
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from . import _pool
from ._native import Tensor

# The runtime's name for each of the libraries' types. Others travel as bytes.
DTYPES = {
    "bool": "bool",
    "bfloat16": "bf16",
    "complex64": "c64",
    "float8_e4m3fn": "f8_e4m3",
    "float8_e4m3fnuz": "f8_e4m3fnuz",
    "float8_e5m2": "f8_e5m2",
    "float8_e5m2fnuz": "f8_e5m2fnuz",
    "float8_e8m0fnu": "f8_e8m0",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
_LIBRARY_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
# The runtime's tensors have no more dimensions. Others travel as bytes.
_DIMS_LIMIT = 16
# A smaller tensor is copied sooner than it is mapped.
_MAPPED_FROM_BYTES = 64 << 10

# What `empty` has made, by its address.
_in_arenas: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


# NumPy takes microseconds to name a type.
@functools.lru_cache(typed=True)
def dtype_name(dtype: Any) -> str | None:
    return DTYPES.get(str(dtype).removeprefix("torch."))


def _own_dtype(value: Any) -> str | None:
    """Its type's name, if the runtime can have both its type and its shape."""
    return dtype_name(value.dtype) if value.ndim <= _DIMS_LIMIT else None


def is_torch(value: Any) -> bool:
    """Whether it is an ordinary dense tensor on the host or an NVIDIA GPU."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.layout is torch.strided
        and (value.is_cpu or value.is_cuda)
        and not (value.is_quantized or value.is_nested)
    )


def is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None and type(value) is numpy.ndarray and not value.dtype.hasobject
    )


def is_plain(value: Any, for_rust: bool) -> bool:
    """Whether the runtime's tensor says all that the reader needs to know of it."""
    if is_torch(value):
        has_more = value.requires_grad or vars(value)
        return _own_dtype(value) is not None and (for_rust or not has_more)
    return for_rust and is_numpy(value) and _own_dtype(value) is not None


class _OnGpu:
    """Bytes of GPU memory, as PyTorch takes them. It keeps their owner."""

    def __init__(self, address: int, len_bytes: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (len_bytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _buffer(address: int, len_bytes: int, owner: object) -> memoryview:
    # ctypes never frees an array's type, so there is one for each power of two.
    whole: Any = (ctypes.c_ubyte * (1 << len_bytes.bit_length())).from_address(address)
    whole.owner = owner
    return memoryview(whole).cast("B")[:len_bytes]


def torch_bytes(address: int, len_bytes: int, device: str, owner: object) -> Any:
    """Memory as a PyTorch tensor of bytes, which keeps `owner`."""
    import torch

    if len_bytes == 0:
        return torch.empty(0, dtype=torch.uint8, device=device)
    if device == "cpu":
        return torch.frombuffer(_buffer(address, len_bytes, owner), dtype=torch.uint8)
    return torch.as_tensor(_OnGpu(address, len_bytes, owner), device=device)


def current_stream(device: str) -> int:
    import torch

    return int(torch.cuda.current_stream(device).cuda_stream)


def _in_place(tensor: Tensor) -> Any:
    """Its bytes in PyTorch, for use on the current stream."""
    if tensor.device != "cpu":
        tensor.track(current_stream(tensor.device))
    return torch_bytes(tensor.address, tensor.span_bytes, tensor.device, tensor)


def _described(value: Any) -> tuple[str, list[int]]:
    name = _own_dtype(value)
    return (name, list(value.shape)) if name else ("u8", [value.nbytes])


def _arena_of(value: Any) -> Tensor | None:
    """The memory that `empty` made, if this PyTorch tensor is a view of such."""
    return _in_arenas.get(value.untyped_storage().data_ptr()) if _in_arenas else None


def is_shared(value: Any) -> bool:
    """Whether a ref or a reader has this PyTorch tensor's own memory."""
    arena = _arena_of(value)
    return _pool.is_shared(value) if arena is None else not arena.is_unique()


def _share(value: Any) -> Tensor | None:
    """A PyTorch tensor's own memory, if that is the runtime's."""
    if not (value.is_contiguous() and value.numel()):
        return None
    if (arena := _arena_of(value)) is not None:
        start = value.data_ptr() - arena.address
        return arena.view(start, start + value.nbytes, *_described(value))
    return _pool.share(value, *_described(value))


def _has_bytes(value: Any) -> bool:
    """Whether its storage has all its elements. FSDP, for one, empties storages."""
    start = value.storage_offset() * value.element_size()
    fits = start + value.nbytes <= value.untyped_storage().nbytes()
    return bool(value.nbytes and value.data_ptr() and fits)


def _publish_torch(value: Any, may_share: bool) -> Tensor:
    import torch

    value = value.detach().resolve_conj().resolve_neg()
    if may_share and (shared := _share(value)) is not None:
        if value.is_cuda:
            shared.track(current_stream(shared.device))
        return shared
    if value.is_cpu and value.is_contiguous() and _has_bytes(value):
        return Tensor.copy_of(value.data_ptr(), value.nbytes, *_described(value))
    tensor = Tensor.allocate(str(value.device), *_described(value))
    if value.numel():
        with torch.no_grad():
            _in_place(tensor).view(value.dtype).view(value.shape).copy_(value)
    return tensor


def _publish_numpy(value: Any) -> Tensor:
    import numpy

    if value.nbytes and value.flags.c_contiguous:
        return Tensor.copy_of(value.ctypes.data, value.nbytes, *_described(value))
    tensor = Tensor.allocate("cpu", *_described(value))
    if value.nbytes:
        memory = _buffer(tensor.address, value.nbytes, tensor)
        numpy.ndarray(value.shape, value.dtype, memory)[...] = value
    return tensor


def identity(value: Any) -> Hashable:
    """The same for PyTorch tensors that are tied."""
    if not is_torch(value) or not value.numel():
        return id(value)
    place = value.device, value.data_ptr(), value.shape, value.stride()
    return place, value.dtype, value.is_conj(), value.is_neg()


def publish(value: Any, may_share: bool = True) -> Tensor:
    """One copy on its own device, or none for memory that is the runtime's."""
    if is_torch(value):
        return _publish_torch(value, may_share)
    return _publish_numpy(value)


def publish_all(values: Sequence[Any], may_share: bool = True) -> list[Tensor]:
    """Those that are tied become one."""
    keys = [identity(value) for value in values]
    distinct = dict(zip(keys, values, strict=True))
    published = {key: publish(value, may_share) for key, value in distinct.items()}
    return [published[key] for key in keys]


def to_torch(tensor: Tensor, dtype: Any = None, shape: Any = None) -> Any:
    """A tensor that may be written, with no effect on any other holder."""
    import torch

    if dtype is None:
        dtype, shape = getattr(torch, _library_dtype(tensor)), tensor.shape
    tensor = tensor.contiguous()
    len_bytes = tensor.span_bytes
    if len_bytes == 0:
        return torch.empty(shape, dtype=dtype, device=tensor.device)
    if tensor.device == "cpu" and len_bytes >= _MAPPED_FROM_BYTES:
        mapping = tensor.map_privately()
        memory = torch_bytes(mapping.address, len_bytes, "cpu", mapping)
        return memory.view(dtype).view(shape).detach()
    return _in_place(tensor).view(dtype).view(shape).clone()


def to_numpy(tensor: Tensor, dtype: Any = None, shape: Any = None) -> Any:
    """A read-only array in the tensor's own memory."""
    import numpy

    if dtype is None:
        dtype, shape = _library_dtype(tensor), tensor.shape
    tensor = tensor.contiguous()
    if tensor.span_bytes == 0:
        return numpy.empty(shape, dtype)
    memory = _buffer(tensor.address, tensor.span_bytes, tensor).toreadonly()
    # As the array's base, this keeps the view, and with it the read-only mark.
    return numpy.frombuffer(memory, numpy.uint8).view(dtype).reshape(shape)


def _library_dtype(tensor: Tensor) -> str:
    if tensor.dtype not in _LIBRARY_DTYPES:
        raise TypeError(f"Python has no type {tensor.dtype}; cast it before sending it")
    return _LIBRARY_DTYPES[tensor.dtype]


@functools.cache
def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def to_library(tensor: Tensor) -> Any:
    """PyTorch's tensor where that is installed, or else NumPy's."""
    return to_torch(tensor) if _has_torch() else to_numpy(tensor)


def empty(*shape: Any, dtype: Any = None, device: Any = None) -> Any:
    """Like `torch.empty`, in memory that is published with no copy.

    Readers see that memory itself. Once it is sent, call
    `experimental.wait_tensor_freed` before writing to it again.
    """
    import torch

    like = torch.empty(*shape, dtype=dtype, device="meta")
    device = torch.empty(0, device=device).device
    if not like.numel():
        return torch.empty_like(like, device=device)
    tensor = Tensor.allocate(str(device), "u8", [like.nbytes])
    _in_arenas[tensor.address] = tensor
    return _in_place(tensor).view(like.dtype).view(like.shape).detach()
