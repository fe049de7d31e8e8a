"""Power fails just as the action has returned."""

from collections.abc import Iterator

from conformance.faults.scenario import CleanRun, CrashState, Series
from conformance.media.snapshots import content


def power_loss(clean: CleanRun) -> Iterator[Series]:
    with clean.replay() as replay:
        recording = clean.driver.medium.lose_power(*replay)
    clean.driver.forget()
    first_told = {content(left): (story, left) for story, left in reversed(recording.power_losses)}
    states = [CrashState(story, clean.folder, left) for story, left in first_told.values()][::-1]
    done = [step.operation for step in recording.steps[: recording.returned] if not step.torn]
    done.append("the save returns   <== power fails")
    yield Series(recording.tier, "Power failed, and {}", states, operations=done)
