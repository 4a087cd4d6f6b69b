"""Where a task or an actor goes, beyond `"DEFAULT"` and `"SPREAD"`."""

import dataclasses
from typing import Any

from .. import _native
from .placement_group import PlacementGroup


@dataclasses.dataclass
class PlacementGroupSchedulingStrategy:
    placement_group: PlacementGroup | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None

    def _place(self, needs: _native.Needs, header: dict[str, Any]) -> _native.Needs:
        if self.placement_group is None:
            return needs
        bundle = self.placement_group_bundle_index
        captures = self.placement_group_capture_child_tasks
        return self.placement_group._place(needs, header, bundle, captures)


@dataclasses.dataclass
class NodeAffinitySchedulingStrategy:
    """With `soft`, any node will do if that one is gone when the call is made."""

    node_id: str
    soft: bool

    def _place(self, needs: _native.Needs, header: dict[str, Any]) -> _native.Needs:
        if self.soft and all(node[0] != self.node_id for node in _native.nodes()):
            return needs
        return needs.on_node(self.node_id)
