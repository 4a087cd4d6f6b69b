"""Times workloads and prints their figures, by one method for every peer."""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import NamedTuple

REPEATS = 5
REPEAT_SECONDS = 0.3
WARM_UP_SECONDS = 0.5
WARM_UP_ROUNDS = 3


class Figure(NamedTuple):
    """The result of a workload."""

    value: float
    unit: str

    @classmethod
    def millis(cls, seconds: float) -> "Figure":
        return cls(seconds * 1e3, "ms")

    @classmethod
    def micros(cls, seconds: float) -> "Figure":
        return cls(seconds * 1e6, "us")


def check(result: object, expected: object) -> None:
    """Fail the workload on a wrong result, even under `python -O`."""
    if result != expected:
        raise RuntimeError(f"expected {expected!r}, got {result!r}")


def median(sample: Callable[[], float]) -> float:
    return statistics.median(sample() for _ in range(REPEATS))


def seconds_per_round(
    play_round: Callable[[int], None],
    warm_up_seconds: float = WARM_UP_SECONDS,
    repeat_seconds: float = REPEAT_SECONDS,
) -> float:
    """Return the median over repeats of each repeat's mean time for a round.

    `play_round` is given the numbers 1, 2, 3 and so on.
    """
    numbers = itertools.count(1)

    def repeat(min_seconds: float, min_rounds: int) -> float:
        start = time.perf_counter()
        rounds = 0
        while rounds < min_rounds or time.perf_counter() - start < min_seconds:
            play_round(next(numbers))
            rounds += 1
        return (time.perf_counter() - start) / rounds

    repeat(warm_up_seconds, WARM_UP_ROUNDS)
    return median(lambda: repeat(repeat_seconds, 1))


def main(
    system: str, package: str, workloads: Mapping[str, Callable[[], Figure]]
) -> None:
    """Run the one workload named on the command line and print its JSON line.

    A process runs only one, so that none inherits the memory or the warm
    workers of another.
    """
    if len(sys.argv) != 2 or sys.argv[1] not in workloads:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(workloads)}")
    workload = sys.argv[1]
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        # The peers and their children log to standard output.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        figure = workloads[workload]()
        line = {
            "system": system,
            "version": metadata.version(package),
            "workload": workload,
            "value": round(figure.value, 4),
            "unit": figure.unit,
        }
        print(json.dumps(line), file=results)
