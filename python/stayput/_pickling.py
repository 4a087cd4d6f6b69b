"""Pickles whose tensors, refs and handles travel beside them."""

import contextvars
import io
import pickle
import types
from collections.abc import Callable, Hashable
from typing import Any

import cloudpickle

from . import _tensors
from ._native import Handle, ObjectRef, Opaque, Tensor

_NATIVE = (ObjectRef, Handle, Tensor, Opaque)

# What `util.register_serializer` has been given in this process, by class.
serializers: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}

_beside: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("beside")


def _native(index: int) -> Any:
    return _beside.get()[index]


def _same(value: Any) -> Any:
    return value


def _torch(tensor: Tensor, dtype: Any, shape: Any, requires_grad: bool) -> Any:
    return _tensors.to_torch(tensor, dtype, shape).requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _transposed(tensor: Tensor, dtype: Any, shape: Any) -> Any:
    return _tensors.to_numpy(tensor, dtype, shape).T


def _in_file(make: Any, parts: tuple[Any, ...], file: str) -> Any:
    return make(*parts).replace(co_filename=file)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.beside: list[Any] = []
        self.tied: dict[Hashable, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _NATIVE:
            self.beside.append(value)
            return _native, (len(self.beside) - 1,)
        if registered := serializers.get(type(value)):
            serializer, deserializer = registered
            return deserializer, (serializer(value),)
        if _tensors.is_torch(value):
            key = _tensors.identity(value), value.requires_grad
            if (first := self.tied.setdefault(key, value)) is not value:
                return _same, (first,)
            parts = value.dtype, tuple(value.shape), value.requires_grad
            made = _torch, (_tensors.publish(value), *parts)
            return *made, vars(value) or None, None, None, _set_attributes
        if _tensors.is_numpy(value) and value.nbytes:
            make: Any = _tensors.to_numpy
            if value.flags.f_contiguous and not value.flags.c_contiguous:
                make, value = _transposed, value.T
            return make, (_tensors.publish(value), value.dtype, value.shape)
        if type(value) is types.CodeType:
            # cloudpickle drops the file's name, and a traceback then has no source.
            make, parts = self.dispatch_table[types.CodeType](value)
            return _in_file, (make, parts, value.co_filename)
        return super().reducer_override(value)


def dump(value: Any) -> tuple[bytes, list[Any]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.beside


def load(pickled: bytes, beside: list[Any]) -> Any:
    token = _beside.set(beside)
    try:
        return pickle.loads(pickled)
    finally:
        _beside.reset(token)


class Pickled:
    """A value that has been pickled already. It arrives as the value."""

    def __init__(self, pickled: bytes, beside: list[Any]) -> None:
        self._parts = pickled, beside

    def __reduce__(self) -> tuple[Any, ...]:
        return load, self._parts
