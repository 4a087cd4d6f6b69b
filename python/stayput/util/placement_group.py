"""Resources that are reserved together. A small actor holds each reservation."""

import os
from typing import Any

from .. import _labels, _native, _options, _running, _session
from .._handles import ActorHandle, Id
from .._native import ObjectRef
from .._objects import get, wait
from ..actor import get_actor, kill
from ..exceptions import ActorDiedError, RayTaskError
from ..remote_function import remote

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_NAME_PREFIX = "placement group "

Bundle = dict[str, float]


class Reservation:
    def __init__(self, terms: dict[str, Any]) -> None:
        self._terms = terms
        self._held: tuple[_native.Opaque, list[str]] | None = None

    def held(self) -> tuple[_native.Opaque, list[str]]:
        if self._held is None:
            bundles = zip(self._terms["bundles"], self._terms["labels"], strict=True)
            needs = [_options.to_needs(it, [labels]) for it, labels in bundles]
            self._held = _native.reserve(needs, self._terms["strategy"])
        return self._held

    def ready(self) -> "PlacementGroup":
        self.held()
        return self.group()

    def group(self) -> "PlacementGroup":
        return PlacementGroup(ActorHandle(_native.this_actor(), None), self._terms)


class PlacementGroup:
    """Bundles of resources, each on one node."""

    def __init__(self, holder: ActorHandle, terms: dict[str, Any]) -> None:
        self._holder, self._terms = holder, terms
        self.id = Id(terms["id"])
        self.bundle_specs: list[Bundle] = terms["bundles"]
        self.bundle_count = len(self.bundle_specs)

    def ready(self) -> ObjectRef["PlacementGroup"]:
        """A ref that is ready once all is reserved. It fails if that can never be."""
        ref: ObjectRef[PlacementGroup] = self._holder.ready.remote()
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
            reservation, _ = get(self._holder.held.remote())
        except ActorDiedError as error:
            raise ValueError("the placement group has been removed") from error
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
    }
    holder = remote(
        concurrency_groups={"asked": 1},
        name=_NAME_PREFIX + name if name else None,
        lifetime=lifetime,
        scheduling_strategy="DEFAULT",
    )(Reservation).remote(terms)
    holder.held.remote()
    group = PlacementGroup(holder, terms)
    _made_here()[group.id] = group
    return group


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    holder = get_actor(_NAME_PREFIX + placement_group_name)
    group: PlacementGroup = get(
        holder.group.options(concurrency_group="asked").remote()
    )
    return group


def get_current_placement_group() -> PlacementGroup | None:
    group: PlacementGroup | None = _running.inherited("group")
    return group


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Gives its resources back. Those that an actor uses go back when that ends."""
    kill(placement_group._holder)


def placement_group_table(
    placement_group: PlacementGroup | None = None,
) -> dict[str, Any]:
    """One group's state, or by their ids that of each group that this process made."""
    if placement_group is None:
        return {key: placement_group_table(it) for key, it in _made_here().items()}
    terms = placement_group._terms
    ask = placement_group._holder.__ray_call__.options(concurrency_group="asked")
    try:
        held = get(ask.remote(lambda holder: holder._held))
        state = "CREATED" if held else "PENDING"
    except ActorDiedError:
        held, state = None, "REMOVED"
    return {
        "placement_group_id": terms["id"],
        "name": terms["name"],
        "bundles": dict(enumerate(terms["bundles"])),
        "bundles_to_node_id": dict(enumerate(held[1] if held else ())),
        "strategy": terms["strategy"],
        "state": state,
    }
