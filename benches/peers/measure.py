"""Times workloads and prints their figures, by one method for every peer."""

import itertools
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

# Set in a round of a longer run, to the number of short repeats that the round takes.
BRIEF = os.environ.get("STAYPUT_BENCH_BRIEF")
REPEATS = int(BRIEF or 5)
REPEAT_SECONDS = 0.15 if BRIEF else 0.3
WARM_UP_SECONDS = 0.15 if BRIEF else 0.5
WARM_UP_ROUNDS = 3
SETTLE_WINDOW_SECONDS = 0.05
SETTLE_WINDOWS = 30
TIMEOUT_SECONDS = 120 if BRIEF else 300


class Figure(NamedTuple):
    """The result of a workload: a value for each repeat."""

    samples: list[float]
    unit: str

    @classmethod
    def millis(cls, seconds: list[float]) -> "Figure":
        return cls([it * 1e3 for it in seconds], "ms")

    @classmethod
    def micros(cls, seconds: list[float]) -> "Figure":
        return cls([it * 1e6 for it in seconds], "us")

    def per(self, count: float) -> "Figure":
        return Figure([it / count for it in self.samples], self.unit)


def check(result: object, expected: object) -> None:
    """Fail the workload on a wrong result, even under `python -O`."""
    if result != expected:
        raise RuntimeError(f"expected {expected!r:.200}, got {result!r:.200}")


def repeat(sample: Callable[[], float]) -> list[float]:
    return [sample() for _ in range(REPEATS)]


def settle() -> None:
    """Wait a little for the machine to go idle.

    Ray starts spare workers in the background, and that would fill a short repeat.
    """

    def busy_seconds() -> float:
        user, nice, system = Path("/proc/stat").read_text().split()[1:4]
        return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")

    for _ in range(SETTLE_WINDOWS if BRIEF else 0):
        before = busy_seconds()
        time.sleep(SETTLE_WINDOW_SECONDS)
        if busy_seconds() - before < SETTLE_WINDOW_SECONDS / 2:
            return


def mean_seconds(
    play_round: Callable[[], object], min_seconds: float, min_rounds: int = 1
) -> float:
    """Play rounds for at least so long and so many times; return their mean time."""
    start = time.perf_counter()
    rounds = 0
    while rounds < min_rounds or time.perf_counter() - start < min_seconds:
        play_round()
        rounds += 1
    return (time.perf_counter() - start) / rounds


def seconds_per_round(
    play_round: Callable[[int], None],
    warm_up_seconds: float = WARM_UP_SECONDS,
    repeat_seconds: float = REPEAT_SECONDS,
) -> list[float]:
    """Return a round's mean time in each repeat.

    `play_round` is given the numbers 1, 2, 3 and so on.
    """
    numbers = itertools.count(1)

    def play_next() -> None:
        play_round(next(numbers))

    play_next()
    settle()
    mean_seconds(play_next, warm_up_seconds, WARM_UP_ROUNDS - 1)
    return repeat(lambda: mean_seconds(play_next, repeat_seconds))


def main(
    system: str, package: str, workloads: Mapping[str, Callable[[], Figure]]
) -> None:
    """Run the workloads named on the command line, and print a JSON line for each.

    The first that fails or hangs ends the process, whose state is then in doubt.
    """
    if not sys.argv[1:] or set(sys.argv[1:]) - set(workloads):
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(workloads)}...")
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        # The peers and their children log to standard output.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for workload in sys.argv[1:]:
            signal.alarm(TIMEOUT_SECONDS)
            figure = workloads[workload]()
            line = {
                "system": system,
                "version": metadata.version(package),
                "workload": workload,
                "value": round(statistics.median(figure.samples), 4),
                "unit": figure.unit,
                "samples": [round(it, 4) for it in figure.samples],
            }
            print(json.dumps(line), file=results, flush=True)
