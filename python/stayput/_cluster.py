"""The nodes and their resources, under Ray's names."""

import collections
from typing import Any

from . import _native, _session

_RAY_NAMES = {"cpu": "CPU", "cuda": "GPU"}


def nodes() -> list[dict[str, Any]]:
    """The nodes that are alive. A node's id is its name."""
    _session.current()
    return [
        {
            "NodeID": name,
            "NodeName": name,
            "Alive": True,
            "alive": True,
            "NodeManagerAddress": address,
            "NodeManagerHostname": name,
            "Labels": labels,
            "Resources": {
                **{
                    _RAY_NAMES.get(it, it): total for it, total, _ in resources if total
                },
                f"node:{address}": 1.0,
            },
        }
        for name, address, labels, resources in _native.nodes()
    ]


def cluster_resources() -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for node in nodes():
        for name, amount in node["Resources"].items():
            totals[name] += amount
    return dict(totals)


def available_resources() -> dict[str, float]:
    """What is not taken now. A resource of which nothing is left is left out."""
    _session.current()
    free: dict[str, float] = collections.defaultdict(float)
    for _, address, _, resources in _native.nodes():
        free[f"node:{address}"] += 1.0
        for name, total, used in resources:
            free[_RAY_NAMES.get(name, name)] += total - used
    return {name: round(amount, 4) for name, amount in free.items() if amount > 0}
