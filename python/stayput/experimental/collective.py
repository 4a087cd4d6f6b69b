"""Direct Transport's groups. Only `util.collective` needs one here, by its name."""

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import _session, util
from .._handles import ActorHandle
from .._objects import get
from ..exceptions import RayActorError


@dataclasses.dataclass(frozen=True)
class CommunicatorHandle:
    actors: list[ActorHandle]
    name: str
    backend: str

    def get_rank(self, actor: ActorHandle) -> int:
        """-1 outside the group."""
        return self.actors.index(actor) if actor in self.actors else -1


def _groups() -> dict[str, CommunicatorHandle]:
    groups: dict[str, Any] = _session.current().kept.setdefault(__name__, {})
    return groups


def create_collective_group(
    actors: Sequence[ActorHandle], backend: str, name: str | None = None
) -> CommunicatorHandle:
    if len(set(actors)) < len(actors):
        raise ValueError("an actor can be in a group only once")
    group = CommunicatorHandle(list(actors), name or os.urandom(8).hex(), backend)
    size = len(actors)
    util.collective.create_collective_group(
        actors, size, range(size), backend, group.name
    )
    _groups()[group.name] = group
    return group


def get_collective_groups(
    actors: Sequence[ActorHandle], backend: str | None = None
) -> list[CommunicatorHandle]:
    """Those that have all of these actors."""
    return [
        group
        for group in _groups().values()
        if set(actors) <= set(group.actors) and backend in (None, group.backend)
    ]


def _leave(_actor: object, name: str) -> None:
    util.collective.destroy_collective_group(name)


def destroy_collective_group(group_or_name: CommunicatorHandle | str) -> None:
    name = group_or_name if isinstance(group_or_name, str) else group_or_name.name
    if (group := _groups().pop(name, None)) is None:
        raise ValueError(f"there is no group {name!r}")
    util.collective.destroy_collective_group(name)
    # A member that kept it would take it for the next group with this name.
    for left in [it.__ray_call__.remote(_leave, name) for it in group.actors]:
        with suppress(RayActorError):
            get(left)


def destroy_all_collective_groups() -> None:
    for name in list(_groups()):
        destroy_collective_group(name)
