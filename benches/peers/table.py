"""Reads the benchmarks' JSON lines and prints them as a table with ratios."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable

RAY_VARIANTS = ("ray", "ray-rdt-gloo", "ray-rdt-nixl")
# Like against like: each is a column, if both of its systems have run.
PAIRS = (
    ("ray-rdt-nixl", "stayput-nixl"),
    ("stayput-nixl", "limit-nixl"),
    ("gloo", "stayput"),
    ("torch", "stayput"),
)
MISSING = "-"


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(numerator: float | None, denominator: float | None) -> str:
    if numerator is None or not denominator:
        return MISSING
    return f"{number(numerator / denominator)}x"


def rows(lines: Iterable[str]) -> list[list[str]]:
    """Return the header and one row for each workload, in the order first seen."""
    values: dict[str, dict[str, float]] = defaultdict(dict)
    units: dict[str, str] = {}
    systems = ["stayput"]
    for figure in map(json.loads, lines):
        values[figure["workload"]][figure["system"]] = figure["value"]
        units.setdefault(figure["workload"], figure["unit"])
        if figure["system"] not in systems:
            systems.append(figure["system"])

    pairs = [("stayput", "limit"), *(p for p in PAIRS if set(p) <= set(systems))]
    table = [["workload", "unit", *systems, "best ray/stayput", *map("/".join, pairs)]]
    for workload, of in values.items():
        best_ray = min((of[name] for name in RAY_VARIANTS if name in of), default=None)
        table.append(
            [
                workload,
                units[workload],
                *(number(of.get(system)) for system in systems),
                ratio(best_ray, of.get("stayput")),
                *(ratio(of.get(above), of.get(below)) for above, below in pairs),
            ]
        )
    return table


def main() -> None:
    table = rows(sys.stdin)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for workload, *cells in table:
        aligned = map(str.rjust, cells, widths[1:])
        print(workload.ljust(widths[0]), *aligned, sep="  ")


if __name__ == "__main__":
    main()
