"""Plants bugs in the shipped logic, and fails unless the simulator finds each.

It edits the working tree, one bug at a time, and puts each file back afterwards.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEEDS = 10_000

# Each is a name, a file of actor-core, some of its code, and what stands in its place.
BUGS = [
    ("no quarantine", "proto/leases.rs", "if !viewed.is_empty() {", "if false {"),
    (
        "a retry that runs twice",
        "proto/retries.rs",
        "checked_sub(may_have_run.into())",
        "checked_sub(0)",
    ),
    (
        "a view pins nothing",
        "proto/objects/mod.rs",
        "self.store.insert(view, Stored::View(region));",
        "",
    ),
    (
        "no fencing",
        "proto/following.rs",
        "self.actions.extend(fenced.into_iter().map(Action::Fence));",
        "",
    ),
    (
        "a silent peer is waited for",
        "proto/peers.rs",
        "Verdict::GiveUp => Action::GiveUp(peer)",
        "Verdict::GiveUp => Action::Probe(peer)",
    ),
    (
        "a split keeps its tuple",
        "proto/objects/mod.rs",
        "self.ledger.handle_drop(object);",
        "",
    ),
    (
        "a revocation reaches no holder",
        "proto/objects/endings.rs",
        "holders.map(",
        "holders.take(0).map(",
    ),
    (
        "a restored object wakes nobody",
        "proto/objects/spill.rs",
        "self.answer_all(object, &self.value(object).unwrap_or(value));",
        "",
    ),
    (
        "a read by address is not confirmed",
        "shell/fetch/incoming.rs",
        "|| attempt.path.needs_live_producer()",
        "",
    ),
    (
        "a chunk lands in the wrong place",
        "shell/fetch/chunks.rs",
        "landing.write(region, range.start,",
        "landing.write(region, 0,",
    ),
]


def verdict(path: Path, code: str, bug: str) -> str | None:
    """The simulator's report, if a seed breaks a promise."""
    source = path.read_text()
    if source.count(code) != 1:
        sys.exit(f"{path} no longer has this exactly once: {code}")
    cargo = ["--quiet", "--release", "--package", "stayput-simulator"]
    variables = os.environ | {"CARGO_INCREMENTAL": "1"}
    try:
        path.write_text(source.replace(code, bug))
        build = subprocess.run(
            ["cargo", "build", *cargo],
            cwd=ROOT,
            env=variables,
            capture_output=True,
            check=False,
        )
        if build.returncode:
            sys.exit(build.stderr.decode())
        run = ["cargo", "run", *cargo, "--", "--seeds", str(SEEDS)]
        ended = subprocess.run(
            run, cwd=ROOT, env=variables, capture_output=True, check=False
        )
    finally:
        path.write_text(source)
    reports = (
        line for line in ended.stderr.decode().splitlines() if line.startswith("seed ")
    )
    report = next(reports, None)
    if ended.returncode and not report:
        sys.exit(f"the simulator crashed:\n{ended.stderr.decode()}")
    return report


def main() -> int:
    missed = 0
    for name, file, code, bug in BUGS:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        report = verdict(ROOT / "actor-core/src" / file, code, bug)
        print(f"{name}: {report or f'not found in {SEEDS} seeds'}", flush=True)
        missed += report is None
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
