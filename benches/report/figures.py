"""The figures of one run of the benchmarks, and how they are written."""

import json
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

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
    """Samples by workload and system. Workloads are in the order first seen."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.units: dict[str, str] = {}
        self.machine_notes: list[dict[str, Any]] = []
        # The samples of each round.
        self._rounds: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
        # Figures that come as a median of repeats, without those.
        self._bare: set[tuple[str, str]] = set()
        for position, line in enumerate(lines, 1):
            try:
                self._add(json.loads(line))
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(f"line {position} is no figure: {line!r}") from error

    def _add(self, line: dict[str, Any]) -> None:
        if "machine" in line:
            self.machine_notes.append(line)
            return
        key = line["workload"], line["system"]
        self.units[line["workload"]] = line["unit"]
        self._rounds[key].append(line.get("samples") or [line["value"]])
        if "samples" not in line:
            self._bare.add(key)

    def drop_scarce(self, least: int) -> list[tuple[str, str]]:
        """Forget the figures with fewer samples. Return their workloads and systems."""
        scarce = [
            key
            for key in self._rounds
            if key not in self._bare and len(self.samples(*key)) < least
        ]
        for key in scarce:
            del self._rounds[key]
        return scarce

    def samples(self, workload: str, system: str) -> list[float]:
        return [it for one in self._rounds.get((workload, system), []) for it in one]

    def round_medians(self, workload: str, system: str) -> list[float]:
        return [median(one) for one in self._rounds.get((workload, system), [])]

    def get(self, workload: str, system: str = "stayput") -> float | None:
        samples = self.samples(workload, system)
        return median(samples) if samples else None

    def cell(self, workload: str, system: str = "stayput", divisor: float = 1) -> str:
        """Write the median and the range, or nothing."""
        samples = self.samples(workload, system)
        if not samples:
            return ""
        low, middle, high = (number(it(samples), divisor) for it in (min, median, max))
        return middle if low == high else f"{middle} ({low}\N{EN DASH}{high})"

    def best(self, workload: str, systems: Iterable[str] = PEERS) -> Best | None:
        values = ((self.get(workload, system), system) for system in systems)
        found = (Best(value, system) for value, system in values if value is not None)
        return min(found, default=None)

    def lead(self, workload: str, systems: Iterable[str] = PEERS) -> float | None:
        """Return how many times Stayput's figure the best of `systems` has."""
        best = self.best(workload, systems)
        return ratio(best and best.value, self.get(workload))

    def scale(self, workload: str) -> tuple[str, float]:
        """Return a unit that suits Stayput's figure, and what to divide by for it."""
        unit = self.units[workload]
        ours = self.get(workload) or self.get(workload, "stayput-python") or 0
        if unit == "us" and ours >= 1000:
            return "ms", 1000
        return UNITS.get(unit, unit), 1


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def number(value: float | None, divisor: float = 1) -> str:
    """Write two or three significant digits, or nothing."""
    if value is None:
        return ""
    value /= divisor
    return f"{value:,.0f}" if value >= 9.95 else f"{value:#.2g}".removesuffix(".")
