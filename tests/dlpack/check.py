"""Passes tensors between Stayput and NumPy, and PyTorch if it is installed.

Usage: check.py LIBRARY, which is what cargo builds from this folder.
"""

import ctypes
import importlib.util
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p, py_object
from typing import Any

import numpy as np

FRESH = b"dltensor_versioned"
USED = b"used_dltensor_versioned"
TYPES = {
    "bool": "bool",
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "complex64": "c64",
}


def function(library: Any, name: str, *types: Any) -> Callable[..., Any]:
    """The first type is the result's."""
    return ctypes.PYFUNCTYPE(*types)((name, library))


bridge, api = ctypes.CDLL(sys.argv[1]), ctypes.pythonapi
lend = function(bridge, "lend", c_void_p, c_bool)
give = function(bridge, "give", c_void_p)
address = function(bridge, "address", c_size_t)
is_lent = function(bridge, "is_lent", c_bool)


class Export:
    """Offers a tensor of Stayput's to `from_dlpack`."""

    def __init__(self, managed: int) -> None:
        self.managed = managed

    def __dlpack__(self, **_: object) -> object:
        new = function(api, "PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
        return new(self.managed, FRESH, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)


def take(array: Any) -> str:
    capsule = array.__dlpack__(max_version=(1, 0))
    pointer = function(api, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
    managed = pointer(capsule, FRESH)
    function(api, "PyCapsule_SetName", c_int, py_object, c_char_p)(capsule, USED)
    return str(function(bridge, "take", c_char_p, c_void_p)(managed).decode())


def check_types_and_layouts() -> None:
    for theirs, ours in TYPES.items():
        whole = (np.arange(24) % 7).astype(theirs).reshape(2, 3, 4)
        views = [
            whole,
            whole.T,
            whole[:, 1:],
            whole[::-1, :, ::-2],
            whole[1, 2, 3, ...],
        ]
        for view in (*views, whole[:, :0], np.broadcast_to(whole[0, 1], (5, 4))):
            described = f"{ours} {list(view.shape)} Ok({list(view.tobytes())})"
            assert take(view) == described, (take(view), described)
            back = np.from_dlpack(Export(lend(False)))
            np.testing.assert_array_equal(back, view, strict=True)
    assert "no type with code 5, 128 bits" in take(np.zeros(2, np.complex128))


def check_ownership() -> None:
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    holders = sys.getrefcount(matrix)
    take(matrix)
    assert sys.getrefcount(matrix) == holders, "NumPy's deleter was not called"

    start, view = address(), np.from_dlpack(Export(lend(True)))
    np.testing.assert_array_equal(view, matrix[:, 1:].T, strict=True)
    assert (view.ctypes.data, view.flags.writeable) == (start + 4, False)
    assert is_lent()
    del view
    assert not is_lent()

    owned = np.from_dlpack(Export(give()))
    assert (owned.ctypes.data, owned.flags.writeable) == (start, True)
    take(np.zeros_like(matrix))
    owned += 1
    np.testing.assert_array_equal(owned, matrix + 1)


def check_torch() -> None:
    import torch

    for theirs, ours in {"bfloat16": "bf16", "float8_e4m3fn": "f8_e4m3"}.items():
        matrix = torch.arange(12).reshape(3, 4).to(getattr(torch, theirs)).T
        assert take(matrix).startswith(f"{ours} [4, 3] "), take(matrix)
        start, back = address(), torch.from_dlpack(Export(give()))
        assert (back.dtype, back.data_ptr()) == (matrix.dtype, start)
        assert torch.equal(back.float(), matrix.float())


check_types_and_layouts()
check_ownership()
print("NumPy agrees")
if importlib.util.find_spec("torch"):
    check_torch()
    print("PyTorch agrees")
