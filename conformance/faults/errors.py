"""An operation fails while the job lives on, so that its clean-up code runs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from conformance.faults.scenario import CleanRun, Series
from conformance.media.operations import RAISE, Effect, Fault


def failed_writes(clean: CleanRun) -> Iterator[Series]:
    return _series(clean, "write errors", write_errors(clean))


def full_disk(clean: CleanRun) -> Iterator[Series]:
    """The first write fails, and every later one."""
    limits = clean.driver.medium.size_limits(clean.aims, clean.sizes)
    yield clean.inject("write errors", "In it, {}", (each for each in limits if each.size == 0))


def failed_requests(clean: CleanRun) -> Iterator[Series]:
    """Each read and each write fails, for good and in passing. Of repeats, the first and last."""
    medium = clean.driver.medium
    aims = (
        aim
        for aim in clean.aims
        if aim.aim
        and aim.effect is not Effect.STEP
        and (aim.nth == 1 or aim.last or aim.aim.opaque)
    )
    faults = (f for aim in aims for f in (*medium.errors(aim), *medium.transient_errors(aim)))
    return _series(clean, "", faults)


def _series(clean: CleanRun, tier: str, faults: Iterable[Fault]) -> Iterator[Series]:
    """A choice of the faults, and then those that their trials call for."""
    yield (first := clean.inject(tier, "In it, {}", clean.choose("errors", faults)))
    if clean.scenario.world > 1 or any(each.attempt.violation for each in first.states):
        return  # hits tell little where ranks share them, and each hang costs a timeout
    hits = {each.fault: each.attempt.hits for each in first.states if each.fault}
    if shorter := list(clean.driver.medium.shorter_errors(hits)):
        yield clean.inject(tier, "In it, {}", shorter)


def write_errors(clean: CleanRun) -> Iterator[Fault]:
    medium, aims = clean.driver.medium, clean.aims
    for verb in ("item", "open"):  # whichever of them a worker thread gets
        for aim in [a for a in aims if a.aim and a.aim.verb == verb and a.aim.background][:1]:
            if aim.aim and not aim.aim.in_child:
                aims.append(replace(aim, by_name=False, nth=1, background=True))
                if verb == "item":  # or the calling thread, if it takes any
                    aims.append(replace(aims[-1], background=False, certain=False))
    for aim in aims:
        if aim.aim and aim.aim.verb == "item":
            yield aim.doing(RAISE, "the planner raised an error {}", lasting=True)
    limits = medium.size_limits(clean.aims, clean.sizes)
    yield from (fault for fault in limits if not fault.kills)
    for aim in aims:
        if aim.effect is not Effect.STEP:
            yield from medium.errors(aim)
