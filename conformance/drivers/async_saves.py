"""Start an async save, and hold its background half at a gate."""

from dataclasses import dataclass, replace
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager

from conformance.adapter import Location
from conformance.drivers.backend import BackendDriver
from conformance.findings import Violation
from conformance.media.operations import INJECTED
from conformance.process import channel
from conformance.process.gates import Gate, eventually
from conformance.states.comparison import frozen, leaves, must_equal, poisoned, same
from conformance.states.generations import State


class HeldPlanner(dcp.DefaultSavePlanner):
    """Waits at the start of the save, or at its items. It works in another process too."""

    def __init__(
        self, reached: Gate, go: Gate, where: str, patience: float | None, fail: bool
    ) -> None:
        super().__init__()
        self.reached, self.go, self.where = reached, go, where
        self.patience, self.fail = patience, fail

    def set_up_planner(
        self, state_dict: State, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        self.hold("start")
        super().set_up_planner(state_dict, storage_meta, is_coordinator)

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        self.hold("item")
        if self.fail and write_item.index.fqn == self.plan.items[-1].index.fqn:
            raise RuntimeError(INJECTED)
        return super().resolve_data(write_item)

    def hold(self, where: str) -> None:
        if where == self.where:
            self.reached.open()
            self.go.wait(self.patience)
            self.go.open()


def _expanded(state: State) -> State:
    return {key: v.state_dict() if hasattr(v, "state_dict") else v for key, v in state.items()}


@dataclass(frozen=True)
class Pending:
    """An async save whose staging is done, and whose write is held."""

    backend: BackendDriver
    at: Location
    live: State
    expected: State  # the state as of the call
    future: Any
    planner: HeldPlanner
    uses: tuple[str, ...]

    def reaches_gate(self) -> bool:
        """Wait until the write is held. False if the save ended without coming there."""
        channel.doing("waiting for the background save to start")
        reached = self.planner.reached
        eventually(lambda: reached.is_open() or self.future.done(), 4 * reached.timeout)
        return reached.is_open()

    def error(self, slack: float = 1.0) -> BaseException | None:
        """Release the write, and return what the future raises."""
        self.planner.go.open()
        channel.doing("waiting for the future of async_save", slack)
        try:
            self.future.result()
        except BaseException as error:
            return error
        return None

    def must_succeed(self, slack: float = 1.0) -> None:
        if (error := self.error(slack)) is not None:
            raise self.backend.refusal(self.expected, error, *self.uses)

    def must_hold_state_of_call(self) -> None:
        """Release the write, wait for it, and compare the checkpoint."""
        self.must_succeed()
        backend, expected, at = self.backend, self.expected, self.at
        loaded = backend.afar(lambda: backend.load(poisoned(expected), at))
        try:
            must_equal(self.expected, loaded)
        except Violation as violation:
            raise self._explained(violation, loaded) from None

    def _explained(self, violation: Violation, loaded: State) -> Violation:
        live, expected = dict(leaves(_expanded(self.live))), dict(leaves(self.expected))
        leaked = [k for k, v in leaves(loaded) if same(v, live.get(k)) and not same(v, expected[k])]
        if not leaked:
            return replace(violation, staging=True)
        story = "The checkpoint holds a change that was made after async_save had returned:"
        return replace(violation.after(story), staging=True)


def begin(
    backend: BackendDriver,
    state: State,
    at: Location,
    writer: Any = None,
    *,
    hold: str = "start",
    patience: float | None = None,
    fail: bool = False,
    **options: Any,
) -> Pending:
    """Call async_save and wait for staging, after which torch lets the state change.

    A given `writer` is moved to `at`. With `patience`, the hold gives way by itself.
    """
    if writer is None:
        writer = backend.writer(at)
    else:
        options["checkpoint_id"] = backend.adapter.checkpoint_id(at)
    channel.record(
        "stages", stages := isinstance(writer, AsyncStager) and "async_stager" not in options
    )
    expected = frozen(_expanded(state))
    planner = HeldPlanner(backend.gate(), backend.gate(), hold, patience, fail)
    uses = ("process-mode",) * ("async_checkpointer_type" in options)
    backend.announce("in async_save, which must return while the write is held", expected)
    try:
        future: Any = dcp.async_save(state, storage_writer=writer, planner=planner, **options)
        if hasattr(future, "staging_completion"):
            future.staging_completion.result()
            future = future.upload_completion
        elif stages and not writer.should_synchronize_after_execute:
            writer.synchronize_staging()  # torch leaves that call to the training loop
    except BaseException as error:
        refusal = backend.refusal(expected, error, *uses)
        raise (
            replace(refusal, staging=True) if isinstance(refusal, Violation) else refusal
        ) from None
    return Pending(backend, at, state, expected, future, planner, uses)
