"""Several nodes on this machine, to try what would run on several."""

import dataclasses
from typing import Any

from . import _session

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
        if initialize_head:
            self.head_node = self.add_node(**head_node_args or {})
        if connect:
            self.connect()

    def connect(self, namespace: str | None = None) -> None:
        _session.init(self.address, namespace=namespace)

    def add_node(self, **options: Any) -> Node:
        for name in options.keys() - _OPTIONS:
            raise NotImplementedError(f"add_node({name}=...) is not supported")
        node = {"num_cpus": 1, "node_name": f"node{len(self._nodes)}", **options}
        if _session.is_initialized():
            _session.add_node(node)
        self._nodes.append(node)
        return Node(node["node_name"])

    def wait_for_nodes(self) -> None:
        """A node has joined by the time that it is added."""

    def shutdown(self) -> None:
        _session.shutdown()
        _session.planned.pop(self.address, None)
