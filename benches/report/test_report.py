"""Tests of the report: `python3 -m unittest discover benches/report`."""

import contextlib
import io
import json
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import main
import tables
import targets
from figures import Figures
from machine import Process, others_ticks

DASH = "\N{EN DASH}"


def figure(system: str, workload: str, *samples: float) -> str:
    line = {"system": system, "workload": workload, "value": samples[0], "unit": "us"}
    return json.dumps({**line, "samples": samples})


def notes(*others_seconds: float, steal_seconds: float = 0) -> list[str]:
    """Return a note for each count of other processes' time, 100 core seconds apart."""
    return [
        json.dumps(
            {
                "machine": "2 cores",
                "core_seconds": 100 * position,
                "others_seconds": others,
                "steal_seconds": steal_seconds * position,
            }
        )
        for position, others in enumerate(others_seconds)
    ]


def all_workloads() -> list[str]:
    usage = subprocess.check_output([main.ROOT / "benches/run", "--help"], text=True)
    return usage.partition("Workloads:")[2].partition("\n\n")[0].split()


def verdicts(*lines: str) -> dict[tuple[str, float], str]:
    every = targets.of_rust(Figures(lines))
    return {(it.workload, it.bound): it.verdict() for it in every}


class Ranges(unittest.TestCase):
    def test_a_figure_is_the_median_of_all_rounds_with_their_range(self) -> None:
        rounds = [(12, 90), (11, 13), (14,)]
        figures = Figures(figure("stayput", "call_sync", *it) for it in rounds)
        self.assertEqual(figures.cell("call_sync"), f"13 (11{DASH}90)")

    def test_a_row_has_one_unit_and_names_the_best_peer(self) -> None:
        values = {"stayput": 2000, "ray": 90_000, "monarch": 40_000, "limit": 500}
        figures = Figures(figure(it, "handoff_64m", values[it]) for it in values)
        row = "| `handoff_64m` | ms | 2.0 | 0.50 | 90 | 40 |  | 20 (Monarch) |"
        self.assertIn(row, tables.peers(figures))

    def test_a_broken_line_is_named(self) -> None:
        with self.assertRaisesRegex(ValueError, "line 2"):
            Figures([figure("ray", "spawn", 1), '{"system": "ra'])


class Refusal(unittest.TestCase):
    def refusal(self, *lines: str) -> str:
        return main.refusal(Figures(lines)) or ""

    def test_a_quiet_run_passes_though_small_figures_move(self) -> None:
        small = [figure("limit", "call_sync", it) for it in (0.1, 0.4)]
        ours = [figure("stayput", "handoff_64m", it) for it in (4000, 40_000)]
        self.assertEqual(self.refusal(*notes(7, 9), *small, *ours), "")

    def test_other_processes(self) -> None:
        self.assertIn("other processes may", self.refusal(*notes(0, 6)))

    def test_other_processes_that_have_ended_since(self) -> None:
        self.assertIn("other processes may", self.refusal(*notes(0, 30, 0)))

    def test_a_leap_counts_as_one_step_with_no_core_left(self) -> None:
        self.assertEqual(self.refusal(*notes(*[0] * 25, 9000)), "")
        self.assertIn("took 10.0%", self.refusal(*notes(*[0] * 10, 9000)))

    def test_stolen_time(self) -> None:
        self.assertIn("hypervisor may", self.refusal(*notes(0, 0, steal_seconds=6)))

    def test_limits_that_move(self) -> None:
        limits = [figure("limit", "handoff_64m", it) for it in (4000, 7000)]
        self.assertIn("limits may", self.refusal(*notes(0, 0), *limits))

    def test_a_run_that_did_not_watch_the_machine(self) -> None:
        self.assertIn("not from", self.refusal(figure("stayput", "spawn", 1)))

    def test_our_own_processes_are_no_noise(self) -> None:
        init, runner = Process(0, 1, 500), Process(1, 20, 900)
        ours, stranger = Process(2, 70, 0), Process(1, 10, 100)
        self.assertEqual(
            others_ticks({1: init, 2: runner, 3: ours, 4: stranger}, 2), 111
        )


class Targets(unittest.TestCase):
    def test_a_lead_is_over_the_best_peer(self) -> None:
        lines = [figure("stayput", "call_sync", 10), figure("ray", "call_sync", 990)]
        self.assertEqual(verdicts(*lines)["call_sync", 99], "met")
        lines.append(figure("monarch", "call_sync", 980))
        self.assertEqual(verdicts(*lines)["call_sync", 99], "**missed**")

    def test_a_ceiling(self) -> None:
        for ours, verdict in ((150, "met"), (151, "**missed**")):
            lines = (
                figure("stayput", "handoff_1m", ours),
                figure("limit", "handoff_1m", 100),
            )
            self.assertEqual(verdicts(*lines)["handoff_1m", 1.5], verdict)

    def test_a_missing_figure_meets_nothing(self) -> None:
        self.assertEqual(set(verdicts().values()), {"not measured"})

    def test_rust_leads_by_ten_unless_memory_binds(self) -> None:
        for workload, from_rust in (("micro_put", False), ("micro_put_large", True)):
            values = {"ray": 10, "stayput-python": 9, "stayput": 2}
            figures = Figures(figure(it, workload, values[it]) for it in values)
            met = [it.is_met() for it in targets.of_micro(figures, workload)]
            self.assertEqual(met, [True, from_rust])

    def test_bytes_that_grow_with_the_group(self) -> None:
        figures = Figures(
            figure("stayput", f"broadcast{it}_64m_nodes_bytes", it - 1)
            for it in (2, 4, 8)
        )
        self.assertIn(
            "| 1.00, 3.00, 7.00 | **missed** |", tables.counted_bytes(figures)
        )

    def test_every_workload_has_a_table(self) -> None:
        figures = Figures(figure("stayput", it, 1) for it in all_workloads())
        shown = "".join(table(figures) for table in tables.ALL.values())
        for workload in all_workloads():
            if not workload.endswith("_bytes"):
                self.assertIn(f"`{workload.removeprefix('micro_')}`", shown)


class Publishing(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.errors = self.enterContext(contextlib.redirect_stderr(io.StringIO()))
        (self.root / "docs").mkdir()
        for page in main.PAGES:
            shutil.copy(main.ROOT / page, self.root / page)

    def pages(self) -> str:
        return "".join((self.root / it).read_text("utf-8") for it in main.PAGES)

    def test_the_pages_have_a_place_for_every_table(self) -> None:
        names = {found[2] for found in main.MARKED.finditer(self.pages())}
        self.assertEqual(names, {*tables.ALL, "machine"})

    def test_a_noisy_run_changes_nothing(self) -> None:
        before = self.pages()
        with self.assertRaisesRegex(SystemExit, "too noisy"):
            main.publish(Figures(notes(0, 50)), self.root)
        self.assertEqual(self.pages(), before)
        self.assertFalse((self.root / main.CHART).exists())

    def test_a_failed_workload_does_not_lose_the_rest(self) -> None:
        lines = [
            figure("stayput", "call_sync", 11, 12, 13, 14, 15),
            figure("ray", "call_sync", *[1300] * 5),
            figure("stayput", "tasks", 777, 777),
        ]
        main.publish(Figures([*notes(0, 0), *lines]), self.root)
        self.assertIn(f"| 13 (11{DASH}15) |", self.pages())
        self.assertIn("| `tasks` | µs |  |", self.pages())
        self.assertIn("`refs_100k` |", self.pages())
        self.assertIn("tasks on stayput", self.errors.getvalue())
        self.assertIn("100  (Ray)", (self.root / main.CHART).read_text("utf-8"))
