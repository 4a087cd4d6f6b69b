"""Placement groups, scheduling strategies, a pool, a queue and collectives."""

import importlib
from collections.abc import Callable
from typing import Any

from .. import _native, _pickling, _session
from . import scheduling_strategies
from .actor_pool import ActorPool
from .placement_group import (
    NAME_PREFIX,
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "ActorPool",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "list_named_actors",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
]


def get_node_ip_address() -> str:
    """The address at which the job's other processes reach this one."""
    _session.current()
    return _native.surroundings()[1]


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """The names in this namespace, or else a dict with each name and its namespace."""
    _session.current()
    named = [it for it in _native.actor_names() if not it[1].startswith(NAME_PREFIX)]
    if all_namespaces:
        return [{"name": name, "namespace": space} for space, name in named]
    own = _native.surroundings()[3]
    return [name for space, name in named if space == own]


def register_serializer(
    cls: type, *, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """Has this process send what `serializer` makes of each instance of a class."""
    _pickling.serializers[cls] = serializer, deserializer


def deregister_serializer(cls: type) -> None:
    _pickling.serializers.pop(cls, None)


def __getattr__(name: str) -> Any:
    # These need asyncio, which would slow the start of every worker.
    if name in ("queue", "collective"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"Stayput does not support util.{name}")
