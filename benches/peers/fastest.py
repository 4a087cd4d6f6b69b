"""Times the workloads that pass large arrays through Ray's object store.

The store frees objects late, so it takes fresh pages long after a warm-up. Such a round
is up to twenty times slower than those of a program that has run for a while, and a
mean would count that against Ray.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

from measure import repeat, settle

LEAST_SECONDS = 0.4
MOST_SECONDS = 3
# A round is warm if the machine's shared memory grows by less than this.
FRESH_KIB = 512
WARM_ROUNDS = 2


def shared_kib() -> int:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index("Shmem:") + 1])


def fastest_rounds(play_round: Callable[[int], None]) -> list[float]:
    """Like `seconds_per_round`, but return each repeat's fastest round."""
    numbers = itertools.count(1)

    def sample() -> float:
        spans: list[float] = []
        warm = 0
        while sum(spans) < (MOST_SECONDS if warm < WARM_ROUNDS else LEAST_SECONDS):
            before, start = shared_kib(), time.perf_counter()
            play_round(next(numbers))
            spans.append(time.perf_counter() - start)
            warm += shared_kib() - before < FRESH_KIB
        return min(spans)

    play_round(next(numbers))
    settle()
    return repeat(sample)
