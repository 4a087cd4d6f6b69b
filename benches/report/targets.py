"""What each figure is meant to reach, and whether it does."""

from collections.abc import Iterable
from typing import NamedTuple

from figures import PEERS, RAY, Figures, number, ratio

PYTHON = "stayput-python"
# How many times as fast as Ray each is to be.
PYTHON_LEADS = {
    "python_call_sync": 15,
    "python_call_async": 15,
    "python_tasks": 8,
    "python_handoff_64m": 3,
    "python_startup": 10,
    "python_tokens": 1,
}
MICRO_RUST_LEAD = 10
# From Rust too, these need only be ahead.
BOUND_BY_MEMORY = ("micro_put_large", "micro_put_large_multi")
# The copies of its input that a rank moves in a ring, however large, stay under this.
RANK_COPIES = 2


class Target(NamedTuple):
    """A bound on a measure. `text` follows the one or the other."""

    workload: str
    text: str
    measure: float | None
    bound: float
    is_floor: bool

    def aim(self) -> str:
        return f"at {'least' if self.is_floor else 'most'} {self.bound:g} {self.text}"

    def is_met(self) -> bool:
        if self.measure is None:
            return False
        return (
            self.measure >= self.bound if self.is_floor else self.measure <= self.bound
        )

    def shown(self) -> str:
        """Write the measure, with more digits if it would look like the bound."""
        shown = number(self.measure)
        return f"{self.measure:.4g}" if shown == number(self.bound) else shown

    def verdict(self) -> str:
        if self.measure is None:
            return "not measured"
        return "met" if self.is_met() else "**missed**"


def over_ray(figures: Figures, workload: str, system: str, bound: float) -> Target:
    lead = ratio(figures.get(workload, "ray"), figures.get(workload, system))
    return Target(workload, "times better than Ray", lead, bound, is_floor=True)


def of_micro(figures: Figures, workload: str) -> tuple[Target, Target]:
    """Return the row's targets from Python and from Rust."""
    rust_lead = 1 if workload in BOUND_BY_MEMORY else MICRO_RUST_LEAD
    return (
        over_ray(figures, workload, PYTHON, 1),
        over_ray(figures, workload, "stayput", rust_lead),
    )


def of_bytes(figures: Figures, workload: str) -> Target:
    return Target(
        workload, "copies", figures.get(workload), RANK_COPIES, is_floor=False
    )


def of_rust(figures: Figures) -> list[Target]:
    def ahead(
        workload: str,
        bound: float,
        of: str = "the best peer",
        systems: Iterable[str] = PEERS,
    ) -> Target:
        lead = figures.lead(workload, systems)
        return Target(workload, f"times better than {of}", lead, bound, is_floor=True)

    def near(workload: str, bound: float, of: str = "the limit") -> Target:
        measure = ratio(figures.get(workload), figures.get(workload, "limit"))
        return Target(workload, f"times {of}", measure, bound, is_floor=False)

    spawned = ratio(figures.get("spawned_call"), figures.get("call_sync"))
    return [
        ahead("startup", 53),
        ahead("spawn", 61),
        ahead("recover", 310),
        ahead("call_sync", 99),
        Target("spawned_call", "times `call_sync`", spawned, 2, is_floor=False),
        ahead("call_async", 150),
        ahead("tasks", 20, "Ray", RAY),
        near("first_512m", 1, "a new `Vec`"),
        ahead("handoff_4k", 30),
        near("handoff_4k", 1.5),
        near("handoff_1m", 1.5),
        near("handoff_64m", 1.15),
        near("handoff_512m", 1.2),
        near("weight_sync", 1.2),
        near("allreduce_64m", 1.5),
        near("crossnode_512m_tls", 1.4, "bare TCP"),
        ahead("idle_rss", 10),
        Target("idle_cpu", "% of a core", figures.get("idle_cpu"), 0.2, is_floor=False),
    ]
