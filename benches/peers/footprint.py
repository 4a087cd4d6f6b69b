"""Measures the memory and CPU time of this process and its descendants."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from measure import Figure, repeat

IDLE_ACTORS = 4
SETTLE_SECONDS = 3.0
CPU_WINDOW_SECONDS = 2.0
MEMORY_INTERVAL_SECONDS = 0.2


def idle_rss() -> Figure:
    """Return the proportional set size, which counts a shared page once."""

    def sample() -> float:
        time.sleep(MEMORY_INTERVAL_SECONDS)
        return sum(map(_pss_kib, _process_tree())) / 1024

    time.sleep(SETTLE_SECONDS)
    return Figure(repeat(sample), "MiB")


def idle_cpu() -> Figure:
    """Return the share of one core in use, over consecutive windows."""

    def sample() -> float:
        before = _cpu_seconds(_process_tree())
        start = time.perf_counter()
        time.sleep(CPU_WINDOW_SECONDS)
        after = _cpu_seconds(list(before))
        used = sum(seconds - before[pid] for pid, seconds in after.items())
        return 100 * used / (time.perf_counter() - start)

    time.sleep(SETTLE_SECONDS)
    return Figure(repeat(sample), "%")


def _process_tree() -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            children[int(parent)].append(int(stat.parent.name))
    tree = [os.getpid()]
    for pid in tree:
        tree.extend(children[pid])
    return tree


def _pss_kib(pid: int) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1])
    return 0


def _cpu_seconds(pids: list[int]) -> dict[int, float]:
    """Read each live process's CPU clock; /proc counts only whole 10 ms ticks."""
    seconds = {}
    for pid in pids:
        # The id that clock_getcpuclockid(3) returns, which Python does not wrap.
        clock = (~pid << 3) | 2
        with suppress(OSError):
            seconds[pid] = time.clock_gettime(clock)
    return seconds
