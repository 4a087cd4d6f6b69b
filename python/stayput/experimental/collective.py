"""The groups that Ray's Direct Transport needs.

Any two actors here can exchange tensors, so a group is only a record of its members.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from .. import _options, _session
from .._handles import ActorHandle


@dataclasses.dataclass(frozen=True)
class CommunicatorHandle:
    actors: list[ActorHandle]
    name: str
    backend: str


def _groups() -> dict[str, CommunicatorHandle]:
    groups: dict[str, Any] = _session.current().kept.setdefault(__name__, {})
    return groups


def create_collective_group(
    actors: Sequence[ActorHandle], backend: str, name: str | None = None
) -> CommunicatorHandle:
    _options.check_transport(backend.removeprefix("torch_"))
    if len(set(actors)) < len(actors):
        raise ValueError("an actor can be in a group only once")
    group = CommunicatorHandle(list(actors), name or os.urandom(8).hex(), backend)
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


def destroy_collective_group(group_or_name: CommunicatorHandle | str) -> None:
    name = group_or_name if isinstance(group_or_name, str) else group_or_name.name
    if _groups().pop(name, None) is None:
        raise ValueError(f"there is no group {name!r}")


def destroy_all_collective_groups() -> None:
    _groups().clear()
