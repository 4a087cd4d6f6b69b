"""Turn the lines of `benches/python` into a table of medians, ranges and ratios."""

import json
import statistics
import sys

TARGETS = {
    "call_sync": 15,
    "call_async": 15,
    "tasks": 8,
    "handoff_64m": 3,
    "startup": 10,
}


def cell(values: list[float]) -> str:
    digits = 1 if max(values) < 100 else 0
    low, middle, high = (
        f"{it(values):,.{digits}f}" for it in (min, statistics.median, max)
    )
    return f"{middle} ({low} to {high})"


def main() -> None:
    runs = [json.loads(line) for line in sys.stdin if line.startswith("{")]
    print("| Workload | Stayput, µs | Ray, µs | Times as fast | Target |")
    print("|---|---|---|---|---|")
    for name, target in TARGETS.items():
        ours, theirs = (
            [run[name] for run in runs if run["system"] == system]
            for system in ("stayput", "ray")
        )
        ratio = statistics.median(theirs) / statistics.median(ours)
        goal = f"{target}" if ratio >= target else f"{target}, missed"
        print(f"| `{name}` | {cell(ours)} | {cell(theirs)} | {ratio:.1f} | {goal} |")


if __name__ == "__main__":
    main()
