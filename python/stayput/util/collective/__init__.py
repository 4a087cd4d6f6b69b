"""Collective operations among actors, in place, on PyTorch's or NumPy's tensors.

If a member dies, the others' operations fail and do not hang.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from ... import _native, _options, _running, _session, _tensors
from ..._handles import ActorHandle
from ..._objects import get
from ..._tensors import publish
from ...actor import get_actor, kill
from ...remote_function import remote
from .types import ReduceOp

_NAME_PREFIX = "collective group "


class Rendezvous:
    """Forms a group once each rank has come."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._members: dict[int, ActorHandle] = {}
        self._formed: asyncio.Future[_native.Opaque] = asyncio.Future()

    def add(self, size: int, rank: int, member: ActorHandle) -> None:
        if size != self._size or rank in self._members or self._formed.done():
            raise RuntimeError(
                f"rank {rank} of {size} does not fit the group of {self._size} with "
                "this name; destroy that one, or use another name"
            )
        self._members[rank] = member
        if len(self._members) == size:
            members = [self._members.pop(it)._stayput_native for it in range(size)]
            try:
                self._formed.set_result(_native.Group.form(members))
            except Exception as error:
                self._formed.set_exception(error)

    async def formed(self) -> _native.Opaque:
        return await asyncio.shield(self._formed)


def _known() -> dict[str, tuple[ActorHandle, _native.Group | None]]:
    groups: dict[str, Any] = _session.current().kept.setdefault(__name__, {})
    return groups


def _add(name: str, size: int, members: dict[int, ActorHandle], backend: str) -> None:
    _options.check_transport(backend.removeprefix("torch_"))
    if not all(0 <= rank < size for rank in members):
        raise ValueError(f"a rank is from 0 to {size - 1}")
    place = (
        remote(Rendezvous)
        .options(
            scheduling_strategy="DEFAULT", name=_NAME_PREFIX + name, get_if_exists=True
        )
        .remote(size)
    )
    get([place.add.remote(size, *member) for member in members.items()])
    _known()[name] = place, None


def _group(name: str) -> _native.Group:
    try:
        place, group = _known().get(name) or (get_actor(_NAME_PREFIX + name), None)
    except ValueError:
        raise RuntimeError(
            f"The collective group '{name}' is not initialized"
        ) from None
    if group is None:
        group = _native.Group(get(place.formed.remote()))
        _known()[name] = place, group
    return group


def init_collective_group(
    world_size: int, rank: int, backend: str = "nccl", group_name: str = "default"
) -> None:
    """Has this actor join a group, and waits for the other ranks."""
    if _running.actor is None:
        raise RuntimeError("only an actor can join a collective group")
    this = ActorHandle(_native.this_actor(), _running.actor["description"])
    _add(group_name, world_size, {rank: this}, backend)
    _group(group_name)


def create_collective_group(
    actors: Sequence[ActorHandle],
    world_size: int,
    ranks: Sequence[int],
    backend: str = "nccl",
    group_name: str = "default",
) -> None:
    """Forms a group of these actors, which then use it by its name."""
    if sorted(ranks) != list(range(world_size)) or len(actors) != world_size:
        raise ValueError(f"it takes {world_size} actors, and each rank once")
    _add(group_name, world_size, dict(zip(ranks, actors, strict=True)), backend)
    _group(group_name)


def destroy_collective_group(group_name: str = "default") -> None:
    if (known := _known().pop(group_name, None)) is not None:
        kill(known[0])


def is_group_initialized(group_name: str) -> bool:
    try:
        _group(group_name)
    except RuntimeError:
        return False
    return True


def get_rank(group_name: str = "default") -> int:
    """-1 outside the group."""
    try:
        return _group(group_name).rank()
    except (RuntimeError, ValueError):
        return -1


def get_collective_group_size(group_name: str = "default") -> int:
    return _group(group_name).size() if is_group_initialized(group_name) else -1


def _publish(tensor: Any) -> _native.Tensor:
    tensor = tensor.data if hasattr(tensor, "detach") else tensor
    if not _tensors.is_plain(tensor, for_rust=True):
        raise TypeError(f"a collective takes dense tensors, not this {type(tensor)}")
    return publish(tensor)


def _store(target: Any, result: _native.Tensor) -> None:
    if _tensors.is_numpy(target):
        target[...] = _tensors.to_numpy(result).reshape(target.shape)
    else:
        target.data.copy_(_tensors.to_torch(result).view(target.shape))


def barrier(group_name: str = "default") -> None:
    _group(group_name).barrier()


def broadcast(tensor: Any, src_rank: int = 0, group_name: str = "default") -> None:
    group = _group(group_name)
    result = group.broadcast(_publish(tensor), src_rank)
    if group.rank() != src_rank:
        _store(tensor, result)


def allreduce(
    tensor: Any, group_name: str = "default", op: ReduceOp = ReduceOp.SUM
) -> None:
    _store(tensor, _group(group_name).all_reduce(_publish(tensor), op.name))


def reduce(
    tensor: Any,
    dst_rank: int = 0,
    group_name: str = "default",
    op: ReduceOp = ReduceOp.SUM,
) -> None:
    result = _group(group_name).reduce(_publish(tensor), op.name, dst_rank)
    if result is not None:
        _store(tensor, result)


def allgather(tensor_list: list[Any], tensor: Any, group_name: str = "default") -> None:
    results = _group(group_name).all_gather(_publish(tensor))
    for target, result in zip(tensor_list, results, strict=True):
        _store(target, result)


def reducescatter(
    tensor: Any,
    tensor_list: list[Any],
    group_name: str = "default",
    op: ReduceOp = ReduceOp.SUM,
) -> None:
    library = __import__("numpy" if _tensors.is_numpy(tensor) else "torch")
    whole = _publish(library.stack(tensor_list))
    _store(tensor, _group(group_name).reduce_scatter(whole, op.name))


def send(tensor: Any, dst_rank: int, group_name: str = "default") -> None:
    _group(group_name).send(_publish(tensor), dst_rank)


def recv(tensor: Any, src_rank: int, group_name: str = "default") -> None:
    _store(tensor, _group(group_name).receive(_publish(tensor), src_rank))
