"""Overwrites that are interrupted, and power loss."""

from conformance.checks.crash.interrupted import returned_means_whole
from conformance.checks.registry import check
from conformance.findings import Violation, raise_worst
from conformance.results import Basis, Outcome, Restart
from conformance.rigs import link
from conformance.rigs.crashes.restarts import restart
from conformance.rigs.crashes.scenes import Scene
from conformance.rigs.crashes.sweeps import Case, judge, rehearsal_of
from conformance.rigs.local.folder import Folder
from conformance.rigs.local.tracing import trace
from conformance.rigs.snapshots import Snapshot, content
from conformance.rigs.subject import Subject

_NEW_NAMES = (
    "Data is rewritten under the old metadata, or the old checkpoint is removed first. Write data"
    " under new names, switch with one atomic write, and only then delete."
)


def old_or_new(case: Case) -> None:
    returned_means_whole(case)
    if case.resumed.got not in (Restart.OLD, Restart.NEW):
        raise case.resumed.violation()


@check(
    "crash.overwrite-is-atomic",
    basis=Basis.NO_DATA_LOSS,
    likely=_NEW_NAMES,
    guarantee="atomic-overwrite",
)
def overwrite_is_atomic(subject: Subject) -> None:
    """At every crash state of an overwrite, a load gives the old checkpoint or the new one.

    The new state lists its keys in another order, and is saved by one process and by two ranks.
    """
    judge(subject, "crashed", rule=old_or_new, overwrite=True, draw=True)


@check(
    "crash.failed-overwrite-keeps-old",
    basis=Basis.NO_DATA_LOSS,
    likely=_NEW_NAMES,
    guarantee="atomic-overwrite",
)
def failed_overwrite_keeps_old(subject: Subject) -> None:
    """After any failed write of an overwrite, a load gives the old checkpoint or the new one."""
    judge(subject, "failed", rule=old_or_new, overwrite=True, per_fault=True)


def power_losses(subject: Subject, scene: Scene) -> tuple[list[str], list[tuple[str, Snapshot]]]:
    """The save's operations, and what may be left if power fails as it returns."""
    scene.reset(subject)
    if not subject.on_s3:
        traced = trace(subject, Folder(scene.folder.uri), scene.world, scene.saving(subject))
        link.record("tier", "strace")
        steps = traced.steps[: traced.returned]
        return [step.operation for step in steps if not step.torn], traced.power_losses
    subject.ranks(scene.world, scene.saving(subject))
    subject.place.forget()
    return [], [("the client's memory and temporary files are gone", scene.snapshot(subject))]


@check(
    "crash.survives-power-loss",
    basis=Basis.NO_DATA_LOSS,
    likely="Flush and then fsync each file, fsync its folder after creating or renaming it, and"
    " fsync the parent of a new folder.",
    guarantee="durable",
)
def survives_power_loss(subject: Subject) -> None:
    """A save that has returned survives power loss.

    On local disk, strace records the save, and file data and folder entries that were not
    fsynced are dropped. On S3, only the objects that the server has acknowledged are kept.
    """
    scenes = subject.by_profile([(0, False)], [(0, False), (0, True), (2, False)])
    for world, overwrite in scenes:
        if world and "multiple-ranks" in subject.place.limits:
            continue
        try:
            scene = rehearsal_of(subject, world, overwrite=overwrite).scene
        except Violation as violation:
            if overwrite and violation.outcome is Outcome.REFUSED:
                continue
            raise
        operations, losses = power_losses(subject, scene)
        listing = [f"{number:>3}  {each}" for number, each in enumerate(operations, start=1)]
        violations = []
        first_told = {content(left): (story, left) for story, left in reversed(losses)}
        for story, snapshot in reversed(first_told.values()):
            resumed = restart(subject, scene, snapshot)
            subject.trial((world, overwrite, story))
            if resumed.got is not Restart.NEW:
                found = resumed.violation()
                found.details = (*listing, "     save() returns   <== power fails", *found.details)
                violations.append(found.after(f"Power failed after {scene.title}: {story}."))
        raise_worst(violations)
