"""Live progress on a terminal, and plain lines in a log."""

from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from conformance.report.text import conclusion, explanation, inert
from conformance.results import CheckResult, Outcome, Report, Status, Verdict

_STYLES = {Status.PASS: "green", Status.FAIL: "bold red", Status.ERROR: "bold magenta"}
_VERDICT_STYLES = {Verdict.CONFORMANT: "bold green", Verdict.PARTIAL: "bold yellow"}
_THOROUGH_NEEDS = (
    "The thorough profile saves a tensor of over 2 GiB. That needs 10 GiB of free memory and"
    " 8 GiB of free disk."
)


class Terminal:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(soft_wrap=True, highlight=False, quiet=quiet)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("", total=None)

    def __enter__(self) -> "Terminal":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def opening(self, target: str, environment: Mapping[str, str], profile: str, seed: int) -> None:
        facts = [f"{key} {environment[key]}" for key in ("torch", "python") if key in environment]
        facts += [environment["s3_server"]] if "s3_server" in environment else []
        facts += [f"a service under {environment['prefix']}/"] if "prefix" in environment else []
        self._say(f"Checking {target}: {', '.join(facts)}, {profile} profile, seed {seed}", "bold")
        if profile == "thorough":
            self._say(_THOROUGH_NEEDS)

    def expect(self, checks: int) -> None:
        self._progress.update(self._task, total=checks)

    def result(self, result: CheckResult) -> None:
        trials = f"{result.trials} trial{'s' * (result.trials != 1)}, {result.seconds:.1f} s"
        self._console.print(
            Text.assemble(
                (f"{result.status:<14}", _STYLES.get(result.status, "yellow")),
                f"{result.id:<44}",
                (f" {trials}", "dim"),
                (f"  {result.outcome}" if result.outcome else "", "red"),
            )
        )
        self._progress.advance(self._task)

    def closing(self, report: Report) -> None:
        """Failures come last, where the eye lands."""
        told: set[str] = set()
        for result in sorted(report.checks, key=lambda result: result.status is Status.FAIL):
            if result.status is Status.PASS or result.message in told:
                continue
            if result.status is Status.ERROR:
                told.add(result.message)
            head, _, body = explanation(result).partition("\n")
            alarming = result.outcome is Outcome.WRONG_DATA
            self._say(f"\n{head}", "bold red" if alarming else _STYLES.get(result.status, "yellow"))
            self._say(body)
        *facts, verdict = conclusion(report).split("\n")
        self._say("\n" + "\n".join(facts))
        self._say(verdict, _VERDICT_STYLES.get(report.verdict, "bold red"))

    def _say(self, text: str, style: str = "") -> None:
        encoding = self._console.encoding
        safe = inert(text).encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(Text(safe, style))
