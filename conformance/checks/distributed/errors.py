"""An error on one rank is raised on all."""

from typing import Any

import torch.distributed as dist

from conformance.checks import conditions
from conformance.checks.crash.interrupted import never_wrong
from conformance.checks.distributed.round_trips import own
from conformance.checks.registry import check, on_ranks
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import PlannerError
from conformance.faults.damage import unreadable_files
from conformance.faults.errors import failed_requests
from conformance.faults.loads import LoadOnRanks, SaveAndLoadOnRanks
from conformance.faults.saves import Reloaded
from conformance.faults.sweep import UNTOUCHED, Trial, sweep
from conformance.findings import Raised, Violation, after, require
from conformance.media import Feature
from conformance.results import Basis, Outcome
from conformance.states.comparison import poisoned


def must_tell_of_injection(error: BaseException | None, what: str, culprit: int) -> None:
    story = (
        f"An error was raised in rank {culprit}'s {what}, and on rank {dist.get_rank()} the {what}"
    )
    require(error is not None, f"{story} returned.", Outcome.UNLOADABLE)
    assert error is not None
    failures = getattr(error, "failures", {})
    if culprit not in failures:
        found = Raised.of(error)
        raise Violation(Outcome.OTHER, f"{story} raised only {found}.", error=found)


def failing_on(culprit: int, planner: Any) -> Any:
    return PlannerError().attach(planner) if dist.get_rank() == culprit else planner


@check(
    "distributed.save-error-reaches-all",
    only_if=conditions.DCP_SAVE,
    basis=Basis.RELIED_ON,
    likely="An exception is lost, often on a thread, or cannot be pickled for the other ranks.",
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def save_error_reaches_all(backend: BackendDriver) -> None:
    """If one rank's write fails, the save raises on every rank, and the next one works."""
    state = own(dist.get_rank())
    backend.round_trip(state)
    for culprit in (dist.get_world_size() - 1, 0):
        planner = failing_on(culprit, backend.save_planner())
        error = backend.try_save(state, backend.location(), planner=planner)
        must_tell_of_injection(error, "save", culprit)
    with after("After a failed save:"):
        backend.round_trip(state)


@check(
    "distributed.load-error-reaches-all",
    only_if=conditions.DCP_LOAD,
    basis=Basis.RELIED_ON,
    likely="An exception is lost, often on a thread, or cannot be pickled for the other ranks.",
    reading=True,
    extends=["protocol.read-errors-are-raised", "distributed.per-rank-state"],
)
@on_ranks(2)
def load_error_reaches_all(backend: BackendDriver) -> None:
    """If one rank's read fails, the load raises on every rank."""
    state = own(dist.get_rank())
    at = backend.round_trip(state)
    for culprit in (dist.get_world_size() - 1, 0):
        planner = failing_on(culprit, backend.load_planner())
        error = backend.try_load(poisoned(state), at, planner=planner)
        must_tell_of_injection(error, "load", culprit)


@check(
    "distributed.read-error-reaches-all",
    only_if=conditions.DCP_LOAD,
    basis=Basis.RELIED_ON,
    likely="The storage's error is lost on one rank, or holds a connection or a lock, and so cannot"
    " be pickled for the others.",
    reading=True,
    extends=["distributed.per-rank-state", "crash.failed-read-is-reported"],
    kills=True,
)
def read_error_reaches_all(backend: BackendDriver) -> None:
    """If the storage fails one rank's read, the load raises on every rank, or is exact on all.

    If only native code reads, which no hook sees, each file is replaced by a link that cannot be
    opened.
    """

    def rule(trial: Trial[Reloaded]) -> None:
        story = f"{trial.attempt.error} On another rank the load returned."
        require(not (trial.attempt.error and trial.attempt.returned), story, Outcome.OTHER)

    otherwise = "" if backend.has(Feature.FOLDERS) else UNTOUCHED
    load = LoadOnRanks(backend, 2)
    if not sweep([load], failed_requests, rule=rule, otherwise=otherwise, stop_early=True):
        sweep([SaveAndLoadOnRanks(backend, 2)], unreadable_files, rule=never_wrong)
