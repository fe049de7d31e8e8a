"""The result does not depend on which thread runs when, or on how slow the storage is."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from conformance import profiles
from conformance.adapter import Location
from conformance.checks.crash.interrupted import whole_or_absent
from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.faults.preemption import Point, Preemption, finding_points
from conformance.faults.saves import Reloaded
from conformance.faults.slow_storage import SlowLoad, SlowSave, lags
from conformance.faults.sweep import UNTOUCHED, Trial, sweep
from conformance.findings import NotRun, after
from conformance.media import Feature
from conformance.process.agent import tracing
from conformance.profiles import MIB
from conformance.results import Cost, Restart
from conformance.states.generations import State
from conformance.states.layouts import Layout
from conformance.states.recipes import build

Step = Callable[[], Callable[[], object]]  # it runs, and returns the check of its result


def several_parts(backend: BackendDriver) -> int:
    """A size in bytes that the backend may well cut into parts, and give to its threads."""
    sizes = [n for n in backend.thresholds().tried_as("bytes") if n <= 32 * MIB]
    return max(backend.amount(profiles.SIZE_OF_SEVERAL_PARTS), 2 * max(sizes, default=0) + 4096)


def _save_and_load(backend: BackendDriver, state: State) -> dict[str, Step]:
    stored = backend.saved(state)

    def save() -> Callable[[], object]:
        backend.save(state, (folder := backend.folder()) / "checkpoint")
        return partial(verify, folder)

    def verify(folder: Location) -> None:
        backend.must_load(state, folder / "checkpoint")
        backend.discard(folder)

    def load() -> Callable[[], object]:
        backend.must_load(state, None, backend.reader(stored))
        return bool

    return {"save": save, "load": load}


def _preempt_each(backend: BackendDriver, name: str, step: Step, visits: Counter[Point]) -> None:
    """Preempt at each point's first visit, and then at a later one that the seed picks."""
    draw, points, fired = random.Random(backend.seed), backend.shuffled(sorted(visits)), False
    later = [(p, draw.randint(2, visits[p])) for p in points if visits[p] > 1]
    most = backend.amount(profiles.PREEMPTIONS)
    idle_polls = 30 if backend.has(Feature.REMOTE) else 3
    for point, visit in [*((p, 1) for p in points), *later][:most]:
        preemption = Preemption(point, visit, idle_polls)
        with after(story := f"In the {name}, a thread was preempted {point}, at visit {visit}."):
            with tracing.listening(preemption):
                verify = step()
            verify()
        if preemption.fired:
            backend.trial(story)
            fired = True
    if points and not fired:
        raise NotRun(f"No preemption fired: the {name} ran other lines each time.")


@check(
    "protocol.any-thread-schedule",
    likely="Threads share a buffer, an offset, a file position or a list with no lock around both"
    " the read and the update. The line that is named lies between the two.",
    reading=True,
    extends=["roundtrip.sizes"],
    cost=Cost.HIGH,
)
def any_thread_schedule(backend: BackendDriver) -> None:
    """Saves and loads are exact wherever one of the backend's threads is preempted.

    At each line of its own code that runs beside another thread, a thread is held until no other
    can go on. Lines that only large states reach are tried with such a state.
    """
    known = set[tuple[str, Point]]()
    small = Layout(items=4, size=5000, ends=(900, 70_000, 20, 3000))
    for layout in (small, replace(small, ends=(*small.ends, several_parts(backend)))):
        with backend.unless_unsupported():
            for name, step in _save_and_load(backend, build(str(layout))).items():
                with backend.case(f"In a {name} of {layout.bytes} bytes:"):
                    with finding_points() as visits:
                        verify = step()
                    verify()
                new = Counter({p: n for p, n in visits.items() if (name, p) not in known})
                known |= {(name, point) for point in new}
                _preempt_each(backend, name, step, new)


def _saved_in_time(trial: Trial[Reloaded]) -> None:
    if trial.attempt.returned:
        trial.attempt.value.must_be(Restart.NEW, after="save() returned before it had ended.")
    whole_or_absent(trial)


@check(
    "protocol.slow-storage",
    likely="Results are taken in the order in which they end, or a wait has a timeout whose expiry"
    " is taken for success.",
    extends=["roundtrip.sizes", "protocol.any-thread-schedule"],
    kills=True,
)
def slow_storage(backend: BackendDriver) -> None:
    """If one write or read lags far behind the others, a save or load is exact, or it raises.

    Each operation that may run beside another is held until all else has stopped. Meanwhile the
    backend's timed waits run out.
    """
    for size in (0, several_parts(backend) >> 10):
        each = partial(sweep, otherwise="", stop_early=True)
        save = SlowSave(backend, kibibytes=size)
        each([save], lags, rule=_saved_in_time, otherwise="" if size else UNTOUCHED)
        each(
            [SlowLoad(backend, kibibytes=size)],
            lags,
            rule=lambda trial: trial.attempt.value.must_not_be_wrong(),
        )
