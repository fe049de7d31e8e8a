"""What a manager may promise beyond the required rules."""

from conformance.checks.manager.crashes import old_or_new
from conformance.checks.registry import check
from conformance.drivers.manager import ManagerDriver, in_mode
from conformance.faults.damage import missing_data
from conformance.faults.steps import Steps
from conformance.faults.sweep import sweep
from conformance.findings import NotRun, after
from conformance.states.stamped import Stamp


@check(
    "manager.damaged-step-falls-back",
    likely="The newest committed step is the only one tried. Go on to the step before it.",
    guarantee="damaged-step-fallback",
)
def damaged_step_falls_back(manager: ManagerDriver) -> None:
    """With any one file of the newest step missing or truncated, a resume gives a whole step."""
    sweep([Steps(manager, history=(10,), saves=(20,))], missing_data, rule=old_or_new)


@check(
    "manager.new-work-survives-rollback",
    likely="Steps beyond the rollback still count as the newest, so they fill the keep count and"
    " win the resume.",
    guarantee="rollback-safe",
)
def new_work_survives_rollback(manager: ManagerDriver) -> None:
    """After a rollback to an earlier step, new saves are kept, and a restart resumes from them.

    The job goes back to step 10 of 10, 20 and 30. The next one saves step 20 anew.
    """
    for background in manager.modes:
        manager.run(at := manager.folder(), 10, 20, 30, keep=3)
        story = "With keep=2, a job went back to step 10 of 10, 20 and 30, and saved 11 and 12."
        with in_mode(background, story):
            with manager.job(at, background=background) as job:
                job.load(10).must_be(Stamp(10))
                job.save(Stamp(11), Stamp(12))
                job.finish()
            stored = manager.area(at).snapshot()
            manager.loads(at, 11)[0].must_be(Stamp(11))
            if manager.area(at).snapshot() != stored:  # that load was a rollback of its own
                manager.area(at).restore(stored)
            with manager.job(at, background=background) as job:
                job.load().must_be(Stamp(12))
                job.save(Stamp(20, take=2))
                job.finish()
            with after("The next job saved step 20 anew."):
                manager.must_hold(at, Stamp(12), Stamp(20, take=2))
        manager.trial(background)


@check(
    "manager.resumes-after-export",
    likely="The export is stored as a step, so a resume picks it or retention counts it.",
    guarantee="resumes-after-export",
)
def resumes_after_export(manager: ManagerDriver) -> None:
    """After a final export of the model alone, a resume gives the newest full step."""
    if manager.adapter.export is None:
        raise NotRun("The adapter has no export=. Give it one if the manager can export a model.")
    for background in manager.modes:
        at = manager.folder()
        with in_mode(background, "Steps 10 and 20 were saved, and the model was exported at 25."):
            with manager.job(at, background=background) as job:
                job.save(Stamp(10), Stamp(20))
                job.do(lambda trainer: trainer.export(Stamp(25)))
                job.finish()
            manager.resume(at).must_be(Stamp(20), Stamp(25))
        manager.trial(background)
