"""The tables of the performance page, as Markdown."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from figures import PEERS, RAY, Figures, number, ratio

GROWTH = {
    "Tensors in one object": ("tensors_10k", "tensors_100k"),
    "Live refs": ("refs_10k", "refs_100k"),
    "Queued calls": ("queued_10k", "queued_100k"),
    "Actors, as processes": ("actors_50", "actors_500"),
    "Packed actors": ("packed_10k", "packed_100k"),
    "Claims, in the placer alone": ("place_10k", "place_100k"),
}
SETTINGS = {
    "stayput": "As it comes",
    "stayput-nospin": "No spinning",
    "stayput-quic": "QUIC alone",
    "stayput-nixl": "NIXL",
    "limit-nixl": "Bare NIXL",
}


class Target(NamedTuple):
    """A bound on a measure. `text` has a place for the one or the other."""

    workload: str
    text: str
    measure: float | None
    bound: float
    is_floor: bool


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    rule = ["--:" if side == ">" else "---" for side in align]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def peers(figures: Figures) -> str:
    def row(workload: str) -> list[str]:
        unit, divisor = figures.scale(workload)
        ray = figures.best(workload, RAY)
        best = figures.best(workload)
        values = [
            figures.get(workload),
            figures.get(workload, "limit"),
            ray and ray.value,
            figures.get(workload, "monarch"),
            figures.get(workload, "gloo") or figures.get(workload, "torch"),
        ]
        return [
            f"`{workload}`",
            unit,
            *(number(value, divisor) for value in values),
            PEERS[best.system] if best else "",
            number(figures.lead(workload)),
        ]

    sized = {workload for pair in GROWTH.values() for workload in pair}
    systems = ["Stayput", "Limit", "Ray", "Monarch", "PyTorch"]
    header = ["Workload", "Unit", *systems, "Best peer", "It / Stayput"]
    rows = (row(workload) for workload in figures.values if workload not in sized)
    return markdown(header, rows, "<<>>>>><>")


def targets(figures: Figures) -> str:
    def ahead(workload: str, bound: float, of: str, systems: Iterable[str]) -> Target:
        lead = figures.lead(workload, systems)
        return Target(workload, f"times better than {of}", lead, bound, is_floor=True)

    def ahead_of_all(workload: str, bound: float) -> Target:
        return ahead(workload, bound, "the best peer", PEERS)

    def near(workload: str, bound: float, of: str, pair: tuple[str, str]) -> Target:
        measure = ratio(*(figures.get(workload, system) for system in pair))
        return Target(workload, f"times {of}", measure, bound, is_floor=False)

    limit = ("stayput", "limit")
    large = ("handoff_64m", "handoff_512m", "weight_sync")
    idle = figures.get("idle_cpu")
    every = [
        ahead("call_sync", 30, "Ray", RAY),
        ahead("call_sync", 10, "Monarch", ["monarch"]),
        ahead_of_all("call_async", 100),
        ahead_of_all("handoff_4k", 30),
        *(near(workload, 1.2, "the limit", limit) for workload in large),
        *(ahead_of_all(workload, 50) for workload in ("startup", "spawn", "recover")),
        ahead_of_all("idle_rss", 10),
        Target("idle_cpu", "% of a core", idle, 0.2, is_floor=False),
    ]
    rows = []
    for workload, text, measure, bound, is_floor in every:
        if measure is not None:
            is_met = measure >= bound if is_floor else measure <= bound
            aim = f"at {'least' if is_floor else 'most'} {bound:g} {text}"
            verdict = "met" if is_met else "**missed**"
            shown = number(measure)
            if shown == number(bound):
                shown = f"{measure:.4g}"
            rows.append([f"`{workload}`", aim, shown, verdict])
    return markdown(["Workload", "Target", "Measured", ""], rows, "<<><")


def settings(figures: Figures) -> str:
    rows = []
    for workload, of in figures.values.items():
        if of.keys() & SETTINGS.keys() - {"stayput"}:
            unit, divisor = figures.scale(workload)
            values = (number(of.get(system), divisor) for system in SETTINGS)
            rows.append([f"`{workload}`", unit, *values])
    header = ["Workload", "Unit", *SETTINGS.values()]
    return markdown(header, rows, "<<" + ">" * len(SETTINGS))


def growth(figures: Figures) -> str:
    rows = []
    for what, pair in GROWTH.items():
        small, large = map(figures.get, pair)
        if small and large:
            names = ", ".join(f"`{workload}`" for workload in pair)
            rows.append([what, names, *map(number, (small, large, large / small))])
    header = ["Ten times the", "Workloads", "Before, ms", "After, ms", "Ratio"]
    return markdown(header, rows, "<<>>>")


def headline(figures: Figures) -> str:
    def cell(workload: str, value: float | None) -> str:
        unit, divisor = figures.scale(workload)
        return "" if value is None else f"{number(value, divisor)} {unit}"

    rows = []
    for what, workload in {
        "A call and its answer": "call_sync",
        "Handing over 4 KiB": "handoff_4k",
        "Handing over 64 MiB": "handoff_64m",
        "Syncing GPT-2 to two actors": "weight_sync",
        "Starting an actor": "spawn",
        "Restarting a killed one": "recover",
    }.items():
        if ray := figures.best(workload, RAY):
            values = figures.get(workload), ray.value, figures.get(workload, "monarch")
            rows.append([what, *(cell(workload, value) for value in values)])
    return markdown(["", "Stayput", "Ray", "Monarch"], rows, "<>>>")


ALL: dict[str, Callable[[Figures], str]] = {
    "peers": peers,
    "targets": targets,
    "settings": settings,
    "growth": growth,
    "headline": headline,
}
