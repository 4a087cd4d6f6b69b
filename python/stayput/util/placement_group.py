"""Resources that are reserved together. A small actor holds the reservations."""

import os
from contextlib import suppress
from typing import Any

from .. import _labels, _native, _options, _running, _session
from .._handles import ActorHandle, Id
from .._native import ObjectRef
from .._objects import get, wait
from ..actor import get_actor, kill, method
from ..exceptions import ActorDiedError, RayTaskError, TaskPlacementGroupRemoved
from ..remote_function import remote

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
NAME_PREFIX = "placement group "
_SHARED = f"{__name__} holder"
_REMOVED = "the placement group has been removed"
# Each takes a thread, for as long as its group is pending.
_WAITS_AT_ONCE = 1000

Bundle = dict[str, float]
Terms = dict[str, Any]


class Reservations:
    def __init__(self, first: Terms) -> None:
        self._first = first
        self._groups: dict[str, _native.Reserving] = {}
        self.add(first)

    def add(self, terms: Terms) -> None:
        bundles = zip(terms["bundles"], terms["labels"], strict=True)
        needs = [_options.to_needs(it, [labels]) for it, labels in bundles]
        self._groups[terms["id"]] = _native.Reserving(needs, terms["strategy"])

    def remove(self, key: str) -> None:
        if group := self._groups.pop(key, None):
            group.remove()

    def state(self, key: str) -> tuple[str, list[str]]:
        if key not in self._groups:
            return "REMOVED", []
        nodes = self._groups[key].nodes()
        return ("CREATED", nodes) if nodes else ("PENDING", [])

    @method(concurrency_group="waiting")
    def held(self, key: str) -> _native.Opaque:
        group = self._groups.get(key)
        held = group.wait() if group else None
        if held is None:
            raise TaskPlacementGroupRemoved(_REMOVED)
        return held

    @method(concurrency_group="waiting")
    def ready(self, terms: Terms) -> "PlacementGroup":
        self.held(terms["id"])
        return PlacementGroup(ActorHandle(_native.this_actor(), None), terms)

    def first_group(self) -> "PlacementGroup":
        return PlacementGroup(ActorHandle(_native.this_actor(), None), self._first)


class PlacementGroup:
    """Bundles of resources, each on one node."""

    def __init__(self, holder: ActorHandle, terms: Terms) -> None:
        self._holder, self._terms = holder, terms
        self.id = Id(terms["id"])
        self.bundle_specs: list[Bundle] = terms["bundles"]
        self.bundle_count = len(self.bundle_specs)

    def ready(self) -> ObjectRef["PlacementGroup"]:
        """A ref that is ready once all is reserved. It fails if that can never be."""
        ref: ObjectRef[PlacementGroup] = self._holder.ready.remote(self._terms)
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        ready, _ = wait([self.ready()], timeout=timeout_seconds)
        try:
            return bool(get(ready))
        except RayTaskError:
            return False

    def _place(
        self, needs: _native.Needs, header: dict[str, Any], bundle: int, captures: Any
    ) -> _native.Needs:
        if not -1 <= bundle < self.bundle_count:
            raise ValueError(f"there is no bundle {bundle} among {self.bundle_count}")
        header |= {"group": self, "captures": bool(captures)}
        try:
            reservation = get(self._holder.held.remote(self._terms["id"]))
        except ActorDiedError as error:
            raise TaskPlacementGroupRemoved(_REMOVED) from error
        return needs.in_group(reservation, None if bundle < 0 else bundle)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)


def _made_here() -> dict[str, PlacementGroup]:
    groups: dict[str, PlacementGroup] = _session.current().kept.setdefault(__name__, {})
    return groups


def placement_group(
    bundles: list[Bundle],
    strategy: str = "PACK",
    name: str = "",
    lifetime: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
) -> PlacementGroup:
    """Starts to reserve the bundles, until they are removed or the job ends."""
    if strategy not in _STRATEGIES:
        raise ValueError(f"the strategy is one of {_STRATEGIES}, and not {strategy!r}")
    if not bundles or not all(
        isinstance(it, dict) and any(it.values()) for it in bundles
    ):
        raise ValueError("bundles is a list of dicts, each with some of a resource")
    labels = bundle_label_selector or [{} for _ in bundles]
    if len(labels) != len(bundles):
        raise ValueError("bundle_label_selector needs one entry for each bundle")
    for selector in labels:
        _labels.check_selector("bundle_label_selector", selector)
        if not _labels.is_plain(selector):
            raise NotImplementedError("bundle_label_selector supports only equality")
    terms = {
        "id": os.urandom(8).hex(),
        "name": name,
        "bundles": [{k: float(v) for k, v in it.items()} for it in bundles],
        "labels": labels,
        "strategy": strategy,
        "is_alone": bool(name or lifetime),
    }
    if terms["is_alone"]:
        holder = _new_holder(terms, NAME_PREFIX + name if name else None, lifetime)
    else:
        holder = _add_to_shared_holder(terms)
    group = PlacementGroup(holder, terms)
    _made_here()[group.id] = group
    return group


def _new_holder(
    terms: Terms, name: str | None = None, lifetime: str | None = None
) -> ActorHandle:
    holder: ActorHandle = remote(
        concurrency_groups={"waiting": _WAITS_AT_ONCE},
        name=name,
        lifetime=lifetime,
        scheduling_strategy="DEFAULT",
    )(Reservations).remote(terms)
    return holder


def _add_to_shared_holder(terms: Terms) -> ActorHandle:
    kept = _session.current().kept
    if _SHARED in kept:
        holder: ActorHandle = kept[_SHARED]
        with suppress(ActorDiedError):
            get(holder.add.remote(terms))
            return holder
    holder = kept[_SHARED] = _new_holder(terms)
    return holder


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    holder = get_actor(NAME_PREFIX + placement_group_name)
    group: PlacementGroup = get(holder.first_group.remote())
    return group


def get_current_placement_group() -> PlacementGroup | None:
    group: PlacementGroup | None = _running.inherited("group")
    return group


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Kills its actors, and gives its resources back. A running task may finish."""
    holder, terms = placement_group._holder, placement_group._terms
    with suppress(ActorDiedError):
        get(holder.remove.remote(terms["id"]))
    if terms["is_alone"]:
        kill(holder)


def placement_group_table(
    placement_group: PlacementGroup | None = None,
) -> dict[str, Any]:
    """One group's state, or by their ids that of each group that this process made."""
    if placement_group is None:
        return {key: placement_group_table(it) for key, it in _made_here().items()}
    terms = placement_group._terms
    try:
        state, nodes = get(placement_group._holder.state.remote(terms["id"]))
    except ActorDiedError:
        state, nodes = "REMOVED", []
    return {
        "placement_group_id": terms["id"],
        "name": terms["name"],
        "bundles": dict(enumerate(terms["bundles"])),
        "bundles_to_node_id": dict(enumerate(nodes or [""] * len(terms["bundles"]))),
        "strategy": terms["strategy"],
        "state": state,
    }
