"""The pytest plugin behind the command line and the checkout's conftest.py.

It has no entry point, so an unrelated pytest run never loads it.
"""

import base64
import gc
import pickle
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from conformance import options
from conformance.errors import HarnessError, UsageError
from conformance.masking import masked
from conformance.pytest_suite import as_parameter, check_ids
from conformance.report.files import Destinations
from conformance.report.text import conclusion, inert
from conformance.results import CheckInfo, CheckResult, Status
from conformance.run.agenda import Agenda
from conformance.run.runner import Runner
from conformance.run.session import Briefing, Session, ask_for_briefing

SUITE = Path(__file__).with_name("test_suite.py")

_RESULT = pytest.StashKey[CheckResult]()
_RUNNER = pytest.StashKey[Runner]()
_AGENDA = pytest.StashKey[Agenda]()
_RECORDER = pytest.StashKey["Recorder"]()


def _pack(value: object) -> str:
    return base64.b64encode(pickle.dumps(value)).decode()


def _unpack(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


@dataclass(eq=False)
class Recorder:
    """In the process that owns the session: briefs xdist's workers and gathers their results."""

    session: Session
    on_ready: Callable[[], None] = lambda: None
    on_result: Callable[[CheckResult], None] = lambda _: None
    error: UsageError | HarnessError | None = None  # why nothing could run
    results: list[CheckResult] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[_RECORDER] = self

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dcp_briefing"] = self.session.address

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        """Only now, so that xdist's workers start while the fork server imports torch."""
        try:
            self.session.prepare()
        except (UsageError, HarnessError) as error:
            self.error = error
            pytest.exit(inert(str(error)), pytest.ExitCode.USAGE_ERROR)
        session.config.stash[_RUNNER] = self.session.runner
        self.on_ready()
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if packed := getattr(report, "dcp_result", None):
            self._add(_unpack(packed))
        elif report.failed:  # pytest itself, or an xdist worker, broke under the check
            for check in self.session.checks:
                if f"test_conformance[{check.id}]" in report.nodeid:
                    text = str(getattr(report.longrepr, "reprcrash", report.longreprtext))
                    self._add(
                        CheckResult(check.id, check.level, Status.ERROR, message=masked(text))
                    )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(report.longreprtext)

    def pytest_internalerror(self, excrepr: object) -> None:
        self.problems.append(str(excrepr))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:  # -x arrives as a subclass
            self.problems.append("The run was interrupted.")

    def _add(self, result: CheckResult) -> None:
        self.results.append(result)
        self.on_result(result)


@dataclass(eq=False)
class _Epilogue:
    """What the command line does after a run, for plain pytest."""

    recorder: Recorder
    destinations: Destinations

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.recorder.results:
            report = self.recorder.session.report(
                self.recorder.results, "\n".join(self.recorder.problems)
            )
            self.destinations.write(report)
            terminalreporter.section("dcp-conformance")
            terminalreporter.line(conclusion(report))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dcp-conformance")
    group.addoption("--dcp-target", metavar="TARGET", help="what to check (default: filesystem)")
    for name, spec in options.OPTIONS.items():
        group.addoption(f"--dcp-{name}", **spec)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    def get(name: str) -> Any:
        return config.getoption(f"--dcp-{name}")

    if _RECORDER in config.stash:
        config.option.loadscopereorder = False  # xdist would go by the number of checks in a group
    if config.args_source is not pytest.Config.ArgsSource.ARGS and {
        get("target"),
        get("writer"),
    } != {None}:
        config.args = [str(SUITE)]
    if hasattr(config, "workerinput") or _RECORDER in config.stash or config.option.help:
        return
    paths = [
        Path(config.invocation_params.dir, a.partition("::")[0]).resolve() for a in config.args
    ]
    if not any(SUITE.resolve().is_relative_to(path) for path in paths):
        return
    try:
        destinations = Destinations(get("json"), get("report-dir"))
        destinations.prepare()
        session = Session(options.target_name(get("target"), get), options.settings(get))
        config.add_cleanup(session.close)
    except (UsageError, HarnessError) as error:
        raise pytest.UsageError(inert(str(error))) from None
    recorder = Recorder(session)
    config.pluginmanager.register(recorder)
    config.pluginmanager.register(_Epilogue(recorder, destinations))


def _briefing(config: pytest.Config) -> Briefing | None:
    if _RECORDER in config.stash:
        return config.stash[_RECORDER].session.briefing
    return ask_for_briefing(vars(config)["workerinput"]["dcp_briefing"])


def _for_workers(checks: Sequence[CheckInfo]) -> list[CheckInfo]:
    """The two that all need, sweeps, plain checks, and then the longest, to end together."""
    sweeps = [each for each in checks if each.shares and not each.preload]
    sweeps.sort(key=lambda each: each.shares != "large")  # a hang there has the longest deadline
    plainest = checks[: len(checks) // 4]
    return list(dict.fromkeys([*checks[:2], *sweeps, *plainest, *reversed(checks)]))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "dcp_check" in metafunc.fixturenames:
        briefing = _briefing(metafunc.config)
        grouped = hasattr(metafunc.config, "workerinput")
        checks = briefing.description.selected(briefing.settings.only) if briefing else []
        if grouped and briefing and not briefing.settings.stop:
            checks = _for_workers(checks)
        metafunc.parametrize("dcp_check", [as_parameter(c, grouped=grouped) for c in checks])


def run_check(request: pytest.FixtureRequest, check: CheckInfo) -> CheckResult:
    config = request.config
    if _AGENDA not in config.stash:
        briefing = _briefing(config)
        assert briefing is not None
        if _RUNNER not in config.stash:
            config.stash[_RUNNER] = briefing.runner()
            config.add_cleanup(config.stash[_RUNNER].close)
            gc.freeze()  # this is one of xdist's workers, whose exit is then far quicker
        wanted = check_ids(request.session.items, "dcp_check")
        config.stash[_AGENDA] = briefing.agenda(config.stash[_RUNNER], wanted)
    # Not pytest's own -x, which stops at whichever failure a worker happens to find first.
    if config.stash[_AGENDA].runner.settings.stop and config.stash[_AGENDA].follows_a_failure(
        check
    ):
        pytest.skip("A simpler check has failed.")
    result = request.node.stash[_RESULT] = config.stash[_AGENDA].result(check)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and _RESULT in item.stash:
        vars(report)["dcp_result"] = _pack(item.stash[_RESULT])  # xdist carries text attributes
    return report
