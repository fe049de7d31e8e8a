"""Saves without collectives, in which each rank is its own coordinator."""

from functools import partial

import torch.distributed as dist

from conformance import compat, profiles
from conformance.adapter import Location
from conformance.checks import conditions
from conformance.checks.registry import check, on_ranks
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import stepped
from conformance.faults.scenario import never_fired
from conformance.findings import after
from conformance.media import Feature
from conformance.media.operations import PAUSE, Effect, Fault, fault_points
from conformance.process.gates import Gate, eventually
from conformance.results import Basis
from conformance.states.generations import State, generation


def save_in_turn(backend: BackendDriver, state: State, at: Location) -> None:
    """Ranks save one after another, so that a collision always ends the same way."""
    turns = {
        "before set_up_storage_writer": dist.get_rank(),
        "after finish": dist.get_world_size() - 1 - dist.get_rank(),
    }

    def take_turn(step: str) -> None:
        for _ in range(turns.get(step, 0)):
            dist.barrier()

    backend.save(state, None, use_collectives=False, writer=stepped(backend.writer(at), take_turn))


@check(
    "distributed.uncoordinated-saves",
    basis=Basis.DOCUMENTED,
    likely="Without collectives each rank is its own coordinator. Take `rank` and"
    " `use_collectives` from **kwargs, and name data and metadata by that rank.",
    guarantee="uncoordinated-saves",
    available=compat.HAS_UNCOORDINATED_SAVES,
    only_if=conditions.has_option("use_collectives", "save"),
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def uncoordinated_saves(backend: BackendDriver) -> None:
    """With `use_collectives=False`, each rank loads what it saved."""
    state, at = generation(2 * dist.get_rank() + 1), backend.location()
    save_in_turn(backend, state, at)
    backend.must_load(state, at)
    with after("With all ranks saving at once:"):
        backend.must_load(state, backend.saved(state, use_collectives=False))


@check(
    "distributed.uncoordinated-saves-overlap",
    likely="Ranks share the name of a temporary file. Without collectives they all finish at once.",
    guarantee="uncoordinated-saves",
    needs=Feature.FAULTS_BY_RANK,
    available=compat.HAS_UNCOORDINATED_SAVES,
    only_if=conditions.has_option("use_collectives", "save"),
    extends=["distributed.per-rank-state"],
)
def uncoordinated_saves_overlap(backend: BackendDriver) -> None:
    """With `use_collectives=False`, a rank may save in the middle of another's commit."""
    injector = backend.medium.injector

    def save(at: Location, pause: Fault | None, finished: Gate) -> None:
        """Rank 1 begins once rank 0 is paused or done, so that the two never race."""

        def follow(step: str) -> None:
            match dist.get_rank(), step:
                case 0, "after finish":
                    finished.open()
                case 1, "before set_up_storage_writer":
                    eventually(lambda: injector.fired() or finished.is_open(), backend.timeout / 2)
                case 1, "after finish":
                    injector.clear_fault()

        state = generation(2 * dist.get_rank() + 1)
        try:
            backend.save(state, None, stepped(backend.writer(at), follow), use_collectives=False)
        finally:
            finished.open()
        backend.must_load(state, at)

    def play(pause: Fault | None) -> None:
        folder = backend.folder()
        act = partial(save, folder / "checkpoint", pause, backend.gate())
        with backend.start(2, watched=True) as job:
            ended = backend.inject(pause, job, folder, act, all_ranks_must_raise=False)
        if ended.violation:
            raise ended.violation
        if ended.error:
            raise ended.error
        if pause and not ended.fired:
            raise never_fired(pause)
        backend.trial(pause)

    play(None)
    stores = [
        point
        for point in fault_points(injector.log())
        if point.rank == 0 and point.effect is Effect.STORES
    ]
    for point in stores[-backend.amount(profiles.PAUSES_IN_A_COMMIT) :]:
        pause = point.by_position().with_action(
            PAUSE, "Rank 1 saved while rank 0 was paused before {}."
        )
        with after(pause.story):
            play(pause)
