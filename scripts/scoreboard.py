"""Run every built-in target, and write docs/scoreboard.md from the reports.

Arguments: the folders that hold torchtitan 0.3 and 0.4. With DCP_REPORTS naming a folder, reports
are kept there, and a target that already has one is not run again.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from conformance.report.stored import read_report
from conformance.report.text import OUTCOME_WORDS
from conformance.results import CheckResult, Report, Status
from conformance.targets import BUILT_IN
from scripts.confirmed import CONFIRMED

PAGE = Path(__file__).parent.parent / "docs" / "scoreboard.md"
# Of all the packages that a report names, those that the targets are made of.
_NOTABLE = [
    "fsspec",
    "s3fs",
    "safetensors",
    "s3torchconnector",
    "multi-storage-client",
    "torch_checkpointing",
    "torchtitan",
    "transformers",
    "accelerate",
    "lightning",
]
_OPENING = """\
# Scoreboard

`scripts/tox -e scoreboard` writes this page from real runs of every built-in target: the default
profile and seed 0, with torch {torch} and Python {python} on {platform}.

A fault is described only if it has also been seen without the suite: either its reproducer script
fails, or it is listed in `scripts/confirmed.py`. Others count toward the verdict and are named as
unconfirmed. Faults of torch itself that any backend meets are in [Async saves](async.md).

| Target | Versions | Verdict | Required checks | Holds | Lacks |
|---|---|---|---|---|---|"""


def runs(titans: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each row's label, its target, and what it needs on the module path."""
    for target in BUILT_IN:
        if target == "torchtitan":
            yield "torchtitan 0.3", target, titans[0]
        if target.startswith("torchtitan"):
            yield f"{target} 0.4", target, titans[1]
        else:
            yield target, target, ""


def report_of(label: str, target: str, path: str, folder: Path) -> Report:
    if not (file := folder / f"{label}.json").exists():
        command = [sys.executable, "-m", "conformance", "run", target, "--json", str(file)]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, timeout=3600, check=False)
    return read_report(str(file))


def story(label: str, result: CheckResult, folder: Path) -> str:
    """What happens, or nothing if only the suite has seen it."""
    if told := CONFIRMED.get((label, result.id)):
        return told
    if result.outcome and "dcp.load(" in result.reproducer:  # the others replay through the suite
        (script := folder / "reproducer.py").write_text(result.reproducer, encoding="utf-8")
        ran = subprocess.run(
            [sys.executable, script], capture_output=True, timeout=600, check=False
        )
        if ran.returncode and not re.search(rb"ImportError|ModuleNotFoundError", ran.stderr):
            return f'Breaks "{result.rule.rstrip(".")}": {OUTCOME_WORDS[result.outcome]}.'
    return ""


def row(label: str, report: Report) -> str:
    versions = [
        value if name == "s3_server" else f"{name} {value}"
        for name, value in report.environment.items()
        if name == "s3_server" or name in _NOTABLE
    ]
    held, lacking = ([n for n, v in report.guarantees.items() if v is b] for b in (True, False))
    cells = [
        f"`{label}`",
        ", ".join(versions),
        report.verdict,
        f"{report.passed}/{report.required}",
    ]
    return f"| {' | '.join([*cells, ', '.join(held), ', '.join(lacking)])} |"


def section(label: str, report: Report, folder: Path) -> list[str]:
    faults: dict[str, list[CheckResult]] = {}
    for result in sorted(report.checks, key=lambda result: result.status is not Status.FAIL):
        if result.status in (Status.FAIL, Status.ABSENT):
            faults.setdefault(story(label, result, folder), []).append(result)
    unconfirmed = faults.pop("", [])
    lines = []
    for told, (first, *others) in faults.items():
        also = f" It also shows in {ids(others)}." if others else ""
        lines.append(f"| {first.status}, {first.outcome} | {told}{also} | `{first.replay}` |")
    if lines:
        lines = ["", "| Status | What happens | Replay |", "|---|---|---|", *lines]
    if unconfirmed:
        lines += ["", f"Unconfirmed: {ids(unconfirmed)}."]
    return ["", f"## {label}", *lines] if lines else []


def ids(results: list[CheckResult]) -> str:
    return ", ".join(f"`{result.id}`" for result in results)


def main(titans: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kept = Path(os.environ.get("DCP_REPORTS", scratch))
        reports = {label: report_of(label, *run, kept) for label, *run in runs(titans)}
        lines = [_OPENING.format_map(reports["filesystem"].environment)]
        lines += [row(label, report) for label, report in reports.items()]
        for label, report in reports.items():
            lines += section(label, report, Path(scratch))
    PAGE.write_text("\n".join([*lines, ""]), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
