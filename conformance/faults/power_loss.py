"""Power fails just as the action has returned: after a clean run, and after a failed fsync."""

from collections.abc import Iterator

from conformance.faults.scenario import CleanRun, CrashState, Series
from conformance.findings import Violation
from conformance.media.operations import Fault
from conformance.media.snapshots import content
from conformance.results import Outcome


def power_loss(clean: CleanRun) -> Iterator[Series]:
    yield _series(clean, None)


def power_loss_after_errors(clean: CleanRun) -> Iterator[Series]:
    """A target that raises has promised nothing. One that returns must have made up for it."""
    for aim in clean.aims:
        if aim.aim and aim.aim.verb == "fsync" and (aim.nth == 1 or aim.last):
            try:
                yield _series(clean, next(iter(clean.driver.medium.errors(aim))).by_position())
            except Violation as violation:
                if violation.outcome is not Outcome.REFUSED:
                    raise


def _series(clean: CleanRun, fault: Fault | None) -> Series:
    with clean.replay(fault) as replay:
        recording = clean.driver.medium.lose_power(*replay)
    clean.driver.forget()
    first_told = {content(left): (story, left) for story, left in reversed(recording.power_losses)}
    states = [CrashState(story, clean.folder, left) for story, left in first_told.values()][::-1]
    done = [step.operation for step in recording.steps[: recording.returned] if not step.torn]
    done.append("the save returns   <== power fails")
    before = f"In it, {fault}, and the save returned. " * bool(fault)
    return Series(recording.tier, before + "Power failed, and {}", states, operations=done)
