"""The tables of the performance page, as Markdown."""

from collections.abc import Callable, Iterable, Sequence

import targets
from figures import PEERS, RAY, Figures, number
from targets import PYTHON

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
    "stayput-nospin": "No polling",
    "stayput-quic": "QUIC alone",
    "stayput-nixl": "NIXL",
    "limit-nixl": "Bare NIXL",
}
# What one operation is, in each of Ray's microbenchmarks.
MICRO = {
    "get": "get a small value",
    "put": "put a small value",
    "put_multi": "the same, from 10 tasks",
    "put_large": "put 800 MiB",
    "put_large_multi": "put 80 MiB, from 10 tasks",
    "get_refs": "get a list of 10,000 refs",
    "wait": "wait for 1,000 tasks, one by one",
    "task_sync": "run a task and wait",
    "task_async": "a task, of 1,000 at once",
    "task_batch": "all of those 1,000",
    "task_multi": "a task, of 10,000 from each of 4 actors",
    "call_sync": "call an actor and wait",
    "call_async": "a call, of 1,000 at once",
    "call_threads": "the same, on 16 threads",
    "call_1_n": "a call, of 5,000 from an actor",
    "call_n_n": "a call, of 5,000 from each of 4 tasks",
    "call_n_n_arg": "a call with a ref, of 1,000 from an actor",
    "async_sync": "call an async actor and wait",
    "async_async": "such a call, of 1,000 at once",
    "async_arg": "the same, with an argument",
    "async_1_n": "such a call, of 5,000 from an actor",
    "async_n_n": "such a call, of 5,000 from each of 4 tasks",
    "groups": "reserve and free a placement group, of 100",
}
# The collectives whose bytes are counted, with a place for the number of ranks.
COUNTED = {
    "allreduce{}_4k": "All-reduce of 4 KiB",
    "allreduce{}_64m": "All-reduce of 64 MiB",
    "broadcast{}_64m": "Broadcast of 64 MiB",
}
RANKS = (2, 4, 8)
# The first word of the workloads in the main table, in its order.
FAMILIES = (
    *("startup", "spawn", "recover", "call", "spawned", "tasks", "first", "handoff"),
    *("crossnode", "weight", "sendrecv", "allreduce", "allreduce8", "allgather8"),
    *("broadcast8", "hop", "gather", "crowd", "idle", "scale"),
)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    rule = ["--:" if side == ">" else "---" for side in align]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def main_workloads(figures: Figures) -> list[str]:
    """Return the workloads that have no table of their own."""
    return [
        workload
        for family in FAMILIES
        for workload in sorted(figures.units, key=lambda it: it.endswith("_tls"))
        if workload.partition("_")[0] == family and not workload.endswith("_bytes")
    ]


def peers(figures: Figures) -> str:
    def row(workload: str) -> list[str]:
        unit, divisor = figures.scale(workload)
        columns = (["stayput"], ["limit"], RAY, ["monarch"], ["gloo", "torch"])
        bests = (figures.best(workload, systems) for systems in columns)
        cells = (
            figures.cell(workload, it.system, divisor) if it else "" for it in bests
        )
        best, lead = figures.best(workload), number(figures.lead(workload))
        lead += f" ({PEERS[best.system]})" if best and lead else ""
        return [f"`{workload}`", unit, *cells, lead]

    systems = ["Stayput", "Limit", "Ray", "Monarch", "PyTorch"]
    header = ["Workload", "Unit", *systems, "Best peer / Stayput"]
    return markdown(header, map(row, main_workloads(figures)), "<<>>>>>>")


def rust_targets(figures: Figures) -> str:
    rows = (
        [f"`{it.workload}`", it.aim(), it.shown(), it.verdict()]
        for it in targets.of_rust(figures)
        # A run that is published has notes on the machine, and hides no target.
        if it.workload in figures.units or figures.machine_notes
    )
    return markdown(["Workload", "Target", "Measured", ""], rows, "<<><")


def judged(target: targets.Target) -> str:
    return (
        target.shown()
        if target.is_met()
        else f"{target.shown()} {target.verdict()}".strip()
    )


def micro(figures: Figures) -> str:
    rows = []
    for name, what in MICRO.items():
        if (workload := f"micro_{name}") in figures.units:
            unit, divisor = figures.scale(workload)
            cells = (
                figures.cell(workload, it, divisor) for it in ("ray", PYTHON, "stayput")
            )
            leads = map(judged, targets.of_micro(figures, workload))
            rows.append([f"`{name}`: {what}", unit, *cells, *leads])
    systems = ["Ray", "Stayput, Python", "Stayput, Rust"]
    header = ["One operation", "Unit", *systems, "Ray / Python", "Ray / Rust"]
    return markdown(header, rows, "<<>>>>>")


def python(figures: Figures) -> str:
    rows = []
    for workload, bound in targets.PYTHON_LEADS.items():
        if workload in figures.units:
            unit, divisor = figures.scale(workload)
            cells = (figures.cell(workload, it, divisor) for it in (PYTHON, "ray"))
            lead = judged(targets.over_ray(figures, workload, PYTHON, bound))
            rows.append([f"`{workload}`", unit, *cells, lead, str(bound)])
    header = ["Workload", "Unit", "Stayput", "Ray", "Ray / Stayput", "Target"]
    return markdown(header, rows, "<<>>>>")


def counted_bytes(figures: Figures) -> str:
    def copies(workloads: Sequence[str], system: str) -> str:
        values = [figures.get(workload, system) for workload in workloads]
        return ", ".join(f"{it:.2f}" if it else "?" for it in values) * any(values)

    rows = []
    for name, what in COUNTED.items():
        host, nodes = (
            [f"{name.format(ranks)}{where}_bytes" for ranks in RANKS]
            for where in ("", "_nodes")
        )
        if figures.units.keys() & {*host, *nodes}:
            row = [what]
            for workloads in (host, nodes):
                verdict = targets.of_bytes(figures, workloads[-1]).verdict()
                row += [copies(workloads, "stayput"), verdict]
            rows.append([*row, copies(nodes, "gloo")])
    header = ["With 2, 4 and 8 ranks", "On one host", "", "Across nodes", "", "Gloo"]
    return markdown(header, rows, "<><><>")


def settings(figures: Figures) -> str:
    rows = []
    for workload in figures.units:
        unit, divisor = figures.scale(workload)
        cells = [figures.cell(workload, system, divisor) for system in SETTINGS]
        if any(cells[1:]):
            rows.append([f"`{workload}`", unit, *cells])
    header = ["Workload", "Unit", *SETTINGS.values()]
    return markdown(header, rows, "<<" + ">" * len(SETTINGS))


def growth(figures: Figures) -> str:
    rows = []
    for what, pair in GROWTH.items():
        small, large = map(figures.get, pair)
        if small and large:
            names = ", ".join(f"`{workload}`" for workload in pair)
            rows.append([what, names, *map(figures.cell, pair), number(large / small)])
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
    "targets": rust_targets,
    "python": python,
    "micro": micro,
    "bytes": counted_bytes,
    "settings": settings,
    "growth": growth,
    "headline": headline,
}
