"""Reads the benchmarks' JSON lines and prints them as tables.

With `--publish` it writes them into the manual instead, between the marks
`<!-- benches/run: NAME -->` and `<!-- end -->`, and draws the chart.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import tables
from chart import chart
from figures import Figures

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "docs/performance.md")
CHART = "docs/performance.svg"
MARKED = re.compile(r"(<!-- benches/run: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def machine(_: Figures) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = f"{len(os.sched_getaffinity(0))} cores"
    of = f" ({model[1]})" if model else ""
    return f"The machine has {cores}{of} and {memory_gib:.0f} GiB.\n"


def publish(figures: Figures) -> None:
    parts: dict[str, Callable[[Figures], str]] = {**tables.ALL, "machine": machine}

    def fill(marked: re.Match[str]) -> str:
        return f"{marked[1]}\n{parts[marked[2]](figures)}\n{marked[3]}"

    for page in PAGES:
        text = (ROOT / page).read_text(encoding="utf-8")
        (ROOT / page).write_text(MARKED.sub(fill, text), encoding="utf-8")
    (ROOT / CHART).write_text(chart(figures), encoding="utf-8")


def main() -> None:
    if sys.argv[1:] not in ([], ["--publish"]):
        sys.exit(f"usage: {sys.argv[0]} [--publish] < FIGURES")
    figures = Figures(sys.stdin)
    if sys.argv[1:]:
        publish(figures)
        return
    for table in (tables.peers, tables.targets, tables.settings, tables.growth):
        # A table with only its header has nothing to say of this run.
        if (text := table(figures)).count("\n") > 2:
            print(text)


if __name__ == "__main__":
    main()
