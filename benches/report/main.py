"""Reads the benchmarks' JSON lines and prints them as tables.

With `--publish` it writes them into the manual instead, between the marks
`<!-- benches/run: NAME -->` and `<!-- end -->`, and draws the chart. With `--noise`
it says only how quiet the machine has been.
"""

import re
import sys
from pathlib import Path

import tables
from chart import chart
from figures import Figures
from noise import noise

ROOT = Path(__file__).resolve().parents[2]
PAGES = ("README.md", "docs/performance.md")
CHART = "docs/performance.svg"
MARKED = re.compile(r"(<!-- benches/run: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
LEAST_SAMPLES = 5


def has_rows(table: str) -> bool:
    return table.count("\n") > 2


def refusal(figures: Figures) -> str | None:
    """Return why the run must not be published, if it must not."""
    found = noise(figures)
    if found is None:
        return "These figures are not from `benches/run --publish`."
    if complaints := found.complaints():
        return f"The machine was too noisy: {', and '.join(complaints)}. {found}"
    return None


def publish(figures: Figures, root: Path = ROOT) -> None:
    if reason := refusal(figures):
        sys.exit(f"Nothing was published. {reason}")
    for workload, system in figures.drop_scarce(LEAST_SAMPLES):
        print(
            f"left out, with too few samples: {workload} on {system}", file=sys.stderr
        )
    blocks = {name: table(figures) for name, table in tables.ALL.items()}
    machine = figures.machine_notes[0]["machine"]
    blocks["machine"] = f"The machine has {machine}. {noise(figures)}\n"

    def fill(marked: re.Match[str]) -> str:
        # It has a run of its own, whose lines may or may not have been added.
        if marked[2] == "growth" and not has_rows(blocks["growth"]):
            return marked[0]
        return f"{marked[1]}\n{blocks[marked[2]]}\n{marked[3]}"

    for page in PAGES:
        text = (root / page).read_text(encoding="utf-8")
        (root / page).write_text(MARKED.sub(fill, text), encoding="utf-8")
    (root / CHART).write_text(chart(figures), encoding="utf-8")


def main() -> None:
    if sys.argv[1:] not in ([], ["--publish"], ["--noise"]):
        sys.exit(f"usage: {sys.argv[0]} [--publish | --noise] < FIGURES")
    try:
        figures = Figures(sys.stdin)
    except ValueError as error:
        sys.exit(str(error))
    if sys.argv[1:] == ["--publish"]:
        publish(figures)
    elif sys.argv[1:]:
        print("So far:", refusal(figures) or noise(figures))
    else:
        for name, table in tables.ALL.items():
            if name != "headline" and has_rows(text := table(figures)):
                print(text)


if __name__ == "__main__":
    main()
