"""The one sweep: record a clean run, plan faults, inject each, restart, and judge."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any, Generic, TypeVar

from conformance.adapter import Location
from conformance.drivers.attempts import Attempt
from conformance.faults.scenario import (
    CleanRun,
    CrashState,
    Scenario,
    Series,
    clean_run,
    never_fired,
)
from conformance.findings import BEFORE_ANY_FAULT, NotRun, Violation, raise_worst
from conformance.media.snapshots import content, shape, without_tokens
from conformance.process import channel, events
from conformance.results import Moment, Outcome, Restart, Timeline

R = TypeVar("R")

Kind = Callable[[CleanRun], Iterable[Series]]

SHARED = "sweeps"  # checks that sweep reuse each other's work, if one runner has them
_OPERATIONS_SHOWN, _MOST_DRAWN = 24, 400
_GAP = "     ..."
UNTOUCHED = (
    "No fault could be injected. The target must write under the location that it is given, from"
    " its own process or a child."
)


@dataclass(frozen=True)
class Trial(Generic[R]):
    """A crash state, and what a restart got from it. A hang or a death is raised on access."""

    clean: CleanRun
    state: CrashState
    key: Hashable  # equal for states that are repeats or equivalents of each other
    restarted: R | Violation

    @property
    def scenario(self) -> Any:
        return self.clean.scenario

    @property
    def attempt(self) -> Attempt:
        if self.state.attempt.violation:
            raise self.state.attempt.violation
        return self.state.attempt

    @property
    def restart(self) -> R:
        if isinstance(self.restarted, Violation):
            raise self.restarted
        return self.restarted

    def put_back(self, *, only_to_read: bool = False) -> Location:
        """Restore the folder as the fault left it.

        Without a snapshot, that may take another crash.
        """
        state, used = self.state, self.clean.driver.shared_gate(f"used {self.state.folder}")
        if state.snapshot is None and state.fault and used.is_open():
            return self.clean.attempt(state.fault).folder
        if state.snapshot is None and not only_to_read:
            used.open()
        return self.clean.with_state(state)


def sweep(
    scenarios: Iterable[Scenario[R]],
    *kinds: Kind,
    rule: Callable[[Trial[R]], object],
    where: Callable[[Trial[R]], object] = lambda _: True,
    otherwise: str = UNTOUCHED,
    timelines: bool = False,
    stop_early: bool = False,
) -> bool:
    """Apply `rule` to each trial that `where` picks, and raise the worst violation.

    If there is no such trial, the check is not run, for the reason `otherwise`. With no such
    reason, False is returned.

    With `timelines`, the result gets those, and the sweep goes on after a violation, in case there
    is silent wrong data. `stop_early` is for trials that no other check judges: the rest of them
    are then left out once this check has failed.
    """
    violations: list[Violation] = []
    unfired, judged = [], False
    try:
        for clean in clean_runs(scenarios):
            played = (trials_of(clean, kind) for kind in kinds)
            for series, trials in chain.from_iterable(played if stop_early else map(list, played)):
                unfired += series.unfired
                if trials and timelines and series.in_order:
                    _record_timeline(clean, series, trials)
                for trial in filter(where, trials):
                    judged = True
                    violations += _judge(series, trial, rule)
                    if violations and violations[-1].outcome is Outcome.HANG:
                        raise_worst(violations)
                if any(each.outcome is Outcome.WRONG_DATA or not timelines for each in violations):
                    raise_worst(violations)
    except (Violation, NotRun):
        raise_worst(violations)
        raise
    raise_worst(violations)
    if unfired or (otherwise and not judged):
        raise never_fired(unfired[0]) if unfired else NotRun(otherwise)
    return judged


def clean_runs(scenarios: Iterable[Scenario[Any]]) -> Iterator[CleanRun]:
    for scenario in scenarios:
        try:
            yield clean_run(scenario)
        except Violation as violation:
            if not (scenario.may_refuse and violation.outcome is Outcome.REFUSED):
                raise replace(violation, likely=violation.likely or BEFORE_ANY_FAULT) from None


def trials_of(clean: CleanRun, kind: Kind) -> Iterator[tuple[Series, list[Trial[Any]]]]:
    """The trials of each series of a kind of fault.

    A series is played when it is first asked for.
    """
    played = enumerate(_restart_all(clean, kind))

    def play_to(wanted: int) -> tuple[Series, list[Any]] | None:
        return next((each for number, each in played if number == wanted), None)

    for number in count():
        name = f"{clean.scenario!r} {kind.__module__}.{kind.__name__} {number}"
        if not (found := clean.driver.remembered(name, partial(play_to, number))):
            return
        yield found[0], [Trial(clean, *each) for each in found[1]]


def _restart_all(clean: CleanRun, kind: Kind) -> Iterator[tuple[Series, list[Any]]]:
    restarts: dict[Hashable, Any] = {}
    for series in kind(clean):
        trials = []
        # Within one recording, other bytes are another state. Between runs of an action, random
        # ids differ, so a state is new only if its shape is.
        alike: dict[Hashable, dict[Hashable, int]] = {}
        for state in series.states:
            exact = state.folder if state.snapshot is None else content(state.snapshot)
            outline = exact if state.snapshot is None else shape(state.snapshot, clean.names)
            if state.sizes is not None:
                outline = (*sorted((without_tokens(n), size) for n, size in state.sizes.items()),)
            twins = alike.setdefault(outline, {})
            key = (
                clean.scenario.title,
                hash(outline),
                series.recorded and twins.setdefault(exact, len(twins)),
            )
            if exact not in restarts:
                restarts[exact] = clean.scenario.restart_from(clean, state)
            trials.append((state, key, restarts[exact]))
            if getattr(restarts[exact], "outcome", None) is Outcome.HANG:
                yield series, trials
                return  # each further one would cost a whole timeout
        yield series, trials


def _heading(clean: CleanRun, series: Series) -> str:
    title = clean.scenario.title
    tier = series.tier if series.rank is None else f"{series.tier} of rank {series.rank}"
    return f"{title[0].upper()}{title[1:]}" + (f" ({tier})" if tier else "")


def _record_timeline(clean: CleanRun, series: Series, trials: list[Trial[Any]]) -> None:
    if len(trials) > _MOST_DRAWN:
        trials = clean.driver.sample([each for each in trials if not each.state.torn], _MOST_DRAWN)
    got = (getattr(trial.restarted, "got", Restart.UNLOADABLE) for trial in trials)
    states = (trial.state for trial in trials)
    moments = tuple(
        Moment(s.operation, each, s.number) for s, each in zip(states, got, strict=True)
    )
    channel.record(Timeline(_heading(clean, series), moments, series.total))


def _judge(series: Series, trial: Trial[R], rule: Callable[[Trial[R]], object]) -> list[Violation]:
    state = trial.state
    story = f"{_heading(trial.clean, series)}. {series.story.replace('{}', state.operation)}."
    trial.clean.driver.trial(trial.key if series.in_order else story)
    channel.record(events.Judging(story, series.tier))
    try:
        rule(trial)
    except Violation as violation:
        if trial.clean.driver.debugging:
            channel.record(events.FailedTrial(story, trial))
        if trial.scenario.can_be_rebuilt:
            channel.record(events.FailedState(story, state.snapshot))
        details = (*_listing(series, state), *violation.details)
        return [replace(violation.after(story), details=details, fault=story)]
    finally:
        channel.record(events.Judging())
    return []


def _listing(series: Series, crash: CrashState) -> list[str]:
    """The operations around the crash, numbered as in the timeline. Dots stand for the others."""
    rows = list(enumerate(series.operations, start=1))
    middle = len(rows)
    for state in series.states if series.in_order else ():
        if state is crash:
            middle = len(rows)
            rows.append((state.number, f"{state.operation}   <== the crash"))
        elif not state.torn and not (crash.torn and state.number == crash.number):
            rows.append((state.number, state.operation))
    start = max(0, min(middle - _OPERATIONS_SHOWN // 2, len(rows) - _OPERATIONS_SHOWN))
    lines, last = [], 0
    for number, operation in rows[start : start + _OPERATIONS_SHOWN]:
        if number > last + 1:
            lines.append(_GAP)
        lines.append(f"{number:>3}  {operation}")
        last = number
    return [*lines, _GAP] if lines and last < max(series.total, rows[-1][0]) else lines
