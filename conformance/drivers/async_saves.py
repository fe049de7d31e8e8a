"""Start an async save, and hold its background half at a gate."""

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager

from conformance.adapter import Location, takes
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import PlannerError, before
from conformance.findings import Difference, NotRun, Violation
from conformance.process import channel, events
from conformance.process.gates import Gate, eventually
from conformance.states.comparison import frozen, leaves, must_equal, poisoned, same
from conformance.states.generations import State
from conformance.states.placement import DeviceState

_NO_ASYNC_SAVE = (
    "The adapter has save= but no async_save=. Give it your own, or `async_save=dcp.async_save` if"
    " your users call that."
)


@dataclass
class Hold:
    """Makes a planner wait at the start of the save, or at its items, in another process too."""

    reached: Gate
    go: Gate
    where: str
    patience: float | None
    error: PlannerError | None
    spared: tuple[int, int] | None  # a process and thread that never wait

    def attach(self, planner: Any) -> Any:
        before(planner, "set_up_planner", self.at_start)
        if self.error:
            before(planner, "finish_plan", self.error.at_plan)
        return before(planner, "resolve_data", self.at_item)

    def at_start(self, _: object) -> None:
        self.wait(self.where == "start")

    def at_item(self, item: dcp.WriteItem) -> None:
        self.wait(self.where == "item" or self.spared is not None)
        if self.error:
            self.error.at_item(item)

    def wait(self, here: bool) -> None:
        if here and _thread() != self.spared:
            self.reached.open()
            self.go.wait(self.patience)
            self.go.open()


def _thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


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
    hold: Hold
    uses: tuple[str, ...]
    twin: DeviceState | None  # of `live`, which the target was given in its place

    def train_on(self) -> None:
        """Make the changes to `live` on the device too."""
        if self.twin:
            self.twin.train_on()

    def reaches_gate(self) -> bool:
        """Wait until the write is held. False if the save ended without coming there."""
        channel.doing("waiting for the background save to start")

        def is_held() -> bool:
            in_storage = self.hold.spared and self.backend.medium.injector.held()
            return bool(in_storage) or self.hold.reached.is_open()

        eventually(lambda: is_held() or self.future.done(), 4 * self.backend.timeout)
        return is_held()

    def error(self, slack: float = 1.0) -> BaseException | None:
        """Release the write, and return what the future raises, if anything."""
        self.train_on()
        self.hold.go.open()
        if self.hold.spared:
            self.backend.medium.injector.release()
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
        loaded = backend.in_reader_process(lambda: backend.load(poisoned(expected), at))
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
        difference = Difference(tuple(leaked), changed_later=True)
        return replace(violation.after(story), staging=True, difference=difference, evidence="")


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

    An adapter's own async_save may plan on the calling thread, or wait for its write. So only
    other threads wait at the planner, and their writes are held too, until it is waiting for them.
    """
    if not backend.saves_async:
        raise NotRun(_NO_ASYNC_SAVE)
    injector, own = backend.medium.injector, backend.adapter.async_save is not None
    if own:
        backend.watch()
        injector.hold()
        injector.start_hold_timeout()
    if writer is None:
        writer = backend.writer(at)
    else:
        options["checkpoint_id"] = backend.adapter.checkpoint_id(at)
    stages = isinstance(writer, AsyncStager) and "async_stager" not in options
    if stages or own:
        channel.record(events.OwnStaging())
    expected = frozen(_expanded(state))
    fault, spared = PlannerError() if fail else None, _thread() if own else None
    held = Hold(backend.gate(), backend.gate(), hold, patience, fault, spared)
    if fail or takes(backend.adapter, "async_save", "planner"):
        options["planner"] = held.attach(backend.save_planner())
    backend.require_options("async_save", options)
    in_process = "async_checkpointer_type" in options
    uses = ("async-saves", "process-mode") if in_process else ("async-saves",)
    backend.announce("in async_save, which must return while the write is held", expected)
    twin = backend.twin(state)
    try:
        future = backend.call("async_save", twin.state if twin else state, writer, **options)
        if hasattr(future, "staging_completion"):
            future.staging_completion.result()
            future = future.upload_completion
        elif stages and not writer.should_synchronize_after_execute:
            writer.synchronize_staging()  # torch leaves that call to the training loop
    except BaseException as error:
        if not (own and fail):
            refusal = backend.refusal(expected, error, *uses)
            raise (
                replace(refusal, staging=True) if isinstance(refusal, Violation) else refusal
            ) from None
        (future := Future()).set_exception(error)  # it asked for the data before it returned
    if own and patience is None:
        injector.start_hold_timeout(False)
    return Pending(backend, at, state, expected, future, held, uses, twin)
