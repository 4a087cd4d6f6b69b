"""The figures of one run of the benchmarks, and how they are written."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

# The peers' systems, and what a reader knows each as.
PEERS = {
    "ray": "Ray",
    "ray-rdt-gloo": "Ray, Gloo",
    "ray-rdt-nixl": "Ray, NIXL",
    "monarch": "Monarch",
    "gloo": "Gloo",
    "torch": "PyTorch",
}
RAY = ("ray", "ray-rdt-gloo", "ray-rdt-nixl")
UNITS = {"us": "µs", "%": "% of a core"}


class Best(NamedTuple):
    """The lowest figure among some systems."""

    value: float
    system: str


class Figures:
    """Values by workload and system. Workloads are in the order first seen."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.values: dict[str, dict[str, float]] = defaultdict(dict)
        self.units: dict[str, str] = {}
        for figure in map(json.loads, lines):
            self.values[figure["workload"]][figure["system"]] = figure["value"]
            self.units[figure["workload"]] = figure["unit"]

    def get(self, workload: str, system: str = "stayput") -> float | None:
        return self.values.get(workload, {}).get(system)

    def best(self, workload: str, systems: Iterable[str] = PEERS) -> Best | None:
        of = self.values.get(workload, {})
        return min((Best(of[it], it) for it in systems if it in of), default=None)

    def lead(self, workload: str, systems: Iterable[str] = PEERS) -> float | None:
        """Return how many times Stayput's figure the best of `systems` has."""
        best = self.best(workload, systems)
        return ratio(best and best.value, self.get(workload))

    def scale(self, workload: str) -> tuple[str, float]:
        """Return a unit that suits Stayput's figure, and what to divide by for it."""
        unit = self.units[workload]
        if unit == "us" and (self.get(workload) or 0) >= 1000:
            return "ms", 1000
        return UNITS.get(unit, unit), 1


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def number(value: float | None, divisor: float = 1) -> str:
    """Write two or three significant digits, or nothing."""
    if value is None:
        return ""
    value /= divisor
    return f"{value:,.0f}" if value >= 10 else f"{value:#.2g}".removesuffix(".")
