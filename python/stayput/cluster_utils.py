"""Several nodes on this machine, to try what would run on several."""

import dataclasses
import itertools
import time
from typing import Any

from . import _native, _session

_OPTIONS = ("num_cpus", "num_gpus", "resources", "labels", "node_name")


@dataclasses.dataclass(frozen=True)
class Node:
    node_id: str


class Cluster:
    """Its nodes start with `init(address=cluster.address)`, and share no memory."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: dict[str, Any] | None = None,
    ) -> None:
        self.address = f"planned-{id(self)}"
        self._nodes = _session.planned[self.address] = []
        self._numbers = itertools.count()
        if initialize_head:
            self.head_node = self.add_node(**head_node_args or {})
        if connect:
            self.connect()

    def connect(self, namespace: str | None = None) -> None:
        _session.init(self.address, namespace=namespace)

    def add_node(self, **options: Any) -> Node:
        for name in options.keys() - _OPTIONS:
            raise NotImplementedError(f"add_node({name}=...) is not supported")
        node = {"num_cpus": 1, "node_name": f"node{next(self._numbers)}", **options}
        if _session.is_initialized():
            node["node_name"] = _session.add_node(node)
        self._nodes.append(node)
        return Node(node["node_name"])

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Ends a node and its workers. Even with `allow_graceful`, no call finishes."""
        at = self.list_all_nodes().index(node)
        if _session.is_initialized():
            if at == 0:
                raise ValueError("the driver is on this node; call shutdown() first")
            _native.stop_node(node.node_id)
            while any(name == node.node_id for name, *_ in _native.nodes()):
                time.sleep(0.01)
        del self._nodes[at]

    def list_all_nodes(self) -> list[Node]:
        return [Node(it["node_name"]) for it in self._nodes]

    def wait_for_nodes(self) -> None:
        """A node has joined by the time that it is added."""

    def shutdown(self) -> None:
        _session.shutdown()
        _session.planned.pop(self.address, None)
