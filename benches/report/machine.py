"""Prints a JSON line on the machine, and on the CPU time that the benchmarks lost.

`machine.py PID` is run between two systems, when nothing that is measured runs. PID is
the process that runs them.
"""

import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# The flag in `/proc/PID/stat` of the kernel's threads, which also work for us.
KERNEL_THREAD = 0x0020_0000


class Process(NamedTuple):
    parent: int
    own_ticks: int
    ended_children_ticks: int


def description() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    of = f" ({model[1]})" if model else ""
    return f"{len(os.sched_getaffinity(0))} cores{of} and {memory_gib:.0f} GiB"


def processes() -> dict[int, Process]:
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            if not int(fields[6]) & KERNEL_THREAD:
                own, ended = (sum(map(int, fields[at : at + 2])) for at in (11, 13))
                found[int(stat.parent.name)] = Process(int(fields[1]), own, ended)
    return found


def others_ticks(every: dict[int, Process], runner: int) -> int:
    """Sum the CPU time so far of all but `runner` and its descendants."""

    def lineage(pid: int) -> list[int]:
        return [pid, *lineage(every[pid].parent)] if pid in every else []

    # The benchmarks' orphans end as children of one of these.
    ancestors = lineage(runner)
    return sum(
        process.own_ticks + (0 if pid in ancestors else process.ended_children_ticks)
        for pid, process in every.items()
        if runner not in lineage(pid)
    )


def main() -> None:
    ticks = os.sysconf("SC_CLK_TCK")
    line = {
        "machine": description(),
        "core_seconds": round(time.monotonic() * (os.cpu_count() or 1), 2),
        "others_seconds": others_ticks(processes(), int(sys.argv[1])) / ticks,
        "steal_seconds": int(Path("/proc/stat").read_text().split()[8]) / ticks,
    }
    print(json.dumps(line))


if __name__ == "__main__":
    main()
