"""Judges whether the machine was quiet, by nothing that Stayput or a peer does."""

import statistics
from itertools import pairwise
from typing import NamedTuple

from figures import Figures

# The most of the cores' time that other processes may take, and the hypervisor.
OTHERS_SHARE = 0.05
STEAL_SHARE = 0.05
# The most that the typical limit's slowest round may be, over its fastest.
LIMIT_SPREAD = 1.5
# Shorter limits depend on which cores the processes get, even on an idle machine.
STEADY_FROM = {"us": 1000, "ms": 1}


class Noise(NamedTuple):
    others_share: float
    steal_share: float
    limit_spread: float

    def __str__(self) -> str:
        return (
            f"Other processes took {self.others_share:.1%} of the cores' time and the "
            f"hypervisor {self.steal_share:.1%}. Between rounds, the typical limit "
            f"moved by a factor of {self.limit_spread:.2f}."
        )

    def complaints(self) -> list[str]:
        checks = {
            f"other processes may take at most {OTHERS_SHARE:.0%}": (
                self.others_share <= OTHERS_SHARE
            ),
            f"the hypervisor may take at most {STEAL_SHARE:.0%}": (
                self.steal_share <= STEAL_SHARE
            ),
            f"the limits may move by a factor of at most {LIMIT_SPREAD}": (
                self.limit_spread <= LIMIT_SPREAD
            ),
        }
        return [rule for rule, is_kept in checks.items() if not is_kept]


def noise(figures: Figures) -> Noise | None:
    """Return nothing for a run that has no notes on the machine."""

    def steps(counter: str) -> list[float]:
        counts = (float(note[counter]) for note in figures.machine_notes)
        return [after - before for before, after in pairwise(counts)]

    def growth(counter: str) -> float:
        # A sum over processes falls when one of them ends, and leaps by old work when
        # the run's shell does. No step can have taken more than all the cores.
        both = zip(steps(counter), steps("core_seconds"), strict=True)
        return sum(min(max(step, 0), most) for step, most in both)

    if not (whole := growth("core_seconds")):
        return None
    spreads = [
        max(rounds) / min(rounds)
        for workload, unit in figures.units.items()
        if (rounds := figures.round_medians(workload, "limit"))
        and statistics.median(rounds) >= STEADY_FROM[unit]
    ]
    return Noise(
        growth("others_seconds") / whole,
        growth("steal_seconds") / whole,
        statistics.median(spreads or [1]),
    )
