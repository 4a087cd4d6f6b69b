"""Handles to actors, and calls through them."""

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import _calls, _native, _options
from ._objects import get

# A worker runs any method in a concurrency group under this name and the group's.
IN_GROUP = "__in_group__"


class MethodInfo(NamedTuple):
    parameters: _calls.Parameters
    yields: bool
    options: dict[str, Any]


class Description(NamedTuple):
    """What a caller knows of a Python actor. It travels pickled."""

    class_name: str
    methods: dict[str, MethodInfo]
    groups: list[str]
    max_task_retries: int
    # Whether a call that waits for a ref holds up its caller's later calls.
    is_ordered: bool


@functools.lru_cache(maxsize=256)
def _read(description: bytes) -> Description:
    found: Description = pickle.loads(description)
    return found


_native_method = functools.cache(_native.Method)


class ActorMethod:
    """One method of one actor. It keeps the actor alive, as a handle does."""

    def __init__(
        self,
        actor: _native.Handle,
        description: bytes,
        name: str,
        options: Mapping[str, Any],
    ) -> None:
        self._parts = actor, description, name, options
        self._actor, known = actor, _read(description)
        info = known.methods[name]
        options = {**info.options, **options}
        by_default = 0 if info.yields else known.max_task_retries
        retries = _options.limit(options.get("max_task_retries", by_default))
        self._header = _calls.header_for(options, info.yields, retries)
        self._signature = _calls.Signature(info.parameters)
        group = options.get("concurrency_group")
        if group != info.options.get("concurrency_group"):
            if group not in known.groups:
                raise ValueError(
                    f"{known.class_name} has no concurrency group {group!r}"
                )
            self._header["method"], name = (
                name,
                IN_GROUP + str(known.groups.index(group)),
            )
        self._method = _native_method(f"{name}(*)", retries, known.is_ordered)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        self._signature.check(args, kwargs)
        header = self._header
        if kwargs:
            header, args = _calls.with_names(header, args, kwargs)
        submitted = self._actor.call(self._method, header, args, "stream" in header)
        return _calls.results(header, submitted) if header else submitted

    def options(self, **options: Any) -> "ActorMethod":
        options = _options.checked(options, _options.METHOD, "a method")
        return ActorMethod(*self._parts[:3], {**self._parts[3], **options})

    def _remote(
        self,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        return self.options(**options).remote(*args, **kwargs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            f"Actor methods cannot be called directly; use {self._parts[2]}.remote()"
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return ActorMethod, self._parts


class RustMethod:
    """A method of a Rust actor. Its arguments match by name, or else by position."""

    def __init__(
        self, actor: _native.Handle, name: str, is_stream: bool = False
    ) -> None:
        self._actor, self._name, self._is_stream = actor, name, is_stream

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        names = [*(f"_{at}" for at in range(len(args))), *kwargs]
        names += ["_stream"] if self._is_stream else []
        method = _native_method(f"{self._name}({','.join(names)})", 0, True)
        values = (*args, *kwargs.values())
        submitted = self._actor.call(method, None, values, self._is_stream)
        return _calls.results({"stream": True} if self._is_stream else {}, submitted)

    def options(self, *, num_returns: str) -> "RustMethod":
        """`"streaming"` is for a method whose last parameter is a `Yield`."""
        if num_returns != "streaming":
            raise NotImplementedError(
                "a Rust method takes only num_returns='streaming'"
            )
        return RustMethod(self._actor, self._name, is_stream=True)


class ActorHandle:
    """It can be stored and sent. The actor stops once the last is gone."""

    def __init__(self, native: _native.Handle, description: bytes | None) -> None:
        # No method of the actor is likely to have these names.
        self._stayput_native = native
        # Empty for a Rust actor, and None until the actor has been asked.
        self._stayput_description = description

    @property
    def _actor_id(self) -> "Id":
        return Id(self._stayput_native.id)

    def _stayput_described(self) -> bytes:
        if self._stayput_description is None:
            method = _native_method("__describe__(*)", _options.UNLIMITED, True)
            try:
                self._stayput_description = get(
                    self._stayput_native.call(method, {}, (), False)
                )
            except ValueError:
                self._stayput_description = b""
        return self._stayput_description

    def __getattr__(self, name: str) -> Any:
        is_special = name.startswith("__") and not name.startswith("__ray")
        if "_stayput_description" not in vars(self) or (
            is_special and not self._stayput_description
        ):
            raise AttributeError(name)
        if not (description := self._stayput_described()):
            return RustMethod(self._stayput_native, name)
        if name not in _read(description).methods:
            raise AttributeError(f"{self!r} has no method {name!r}")
        method = vars(self)[name] = ActorMethod(
            self._stayput_native, description, name, {}
        )
        return method

    def __dir__(self) -> list[str]:
        description = self._stayput_described()
        return list(_read(description).methods) if description else []

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ActorHandle)
            and self._stayput_native == other._stayput_native
        )

    def __hash__(self) -> int:
        return hash(self._stayput_native)

    def __repr__(self) -> str:
        name = (
            _read(self._stayput_description).class_name
            if self._stayput_description
            else None
        )
        return f"Actor({name or self._stayput_native.name}, {self._stayput_native.id})"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return ActorHandle, (self._stayput_native, self._stayput_description)

    def __deepcopy__(self, memo: object) -> "ActorHandle":
        return self

    def __class_getitem__(cls, item: object) -> type:
        return cls


class Id(str):
    """An identity, which Ray's programs turn into text with `hex`."""

    def hex(self) -> str:
        return str(self)


def from_handle(native: _native.Handle) -> ActorHandle:
    return ActorHandle(native, None)
