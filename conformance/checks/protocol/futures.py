"""What `write_data`, `read_data` and a returning save promise."""

import atexit
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch.distributed.checkpoint as dcp

from conformance.checks import conditions
from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import Hooked, PlannerError
from conformance.findings import Violation, require
from conformance.media import hook
from conformance.media.injector import PATIENCE_SECONDS
from conformance.process.gates import eventually
from conformance.results import Basis, Cost, Outcome
from conformance.states.comparison import poisoned
from conformance.states.generations import generation


def holding(backend: BackendDriver, verb: str, seen: set[str], noted: list[Any]) -> Any:
    """A hook for `Hooked` that holds other threads at `verb`, or with no verb where they write.

    When the future completes, note what was `seen` by then, and how much is still held.
    """
    injector = backend.medium.injector

    def around(method: Callable[..., Any], plan: Any, planner: Any) -> Any:
        before = set(threading.enumerate())
        injector.hold(verb)
        injector.start_hold_timeout()
        (future := method(plan, planner)).wait()
        injector.start_hold_timeout(False)
        handled = set(seen)
        # Threads that have only just started need time to arrive.
        eventually(
            lambda: injector.held() or {*threading.enumerate()} <= before, PATIENCE_SECONDS / 2
        )
        noted.append((handled, injector.held()))
        injector.disarm()
        return future

    return around


@check(
    "protocol.write-future",
    basis=Basis.DOCUMENTED,
    likely="Work goes on in the background, or is left for `finish`, which only the coordinator"
    " runs. Complete the future after the last write.",
    only_if=conditions.DCP_SAVE,
)
def write_future(backend: BackendDriver) -> None:
    """The future from `write_data` completes only when every item has been written.

    Work on other threads is held back for a moment, first where it asks for data and then
    where it writes. The future must not complete while any is held.
    """
    state = generation(1)
    backend.watch()

    def save_held(where: str, verb: str) -> None:
        at, resolved, at_completion = backend.location(), set[str](), list[Any]()

        def resolve(item: dcp.WriteItem) -> None:
            hook.step("at item")
            resolved.add(item.index.fqn)

        writer = Hooked(
            backend.writer(at), write_data=holding(backend, verb, resolved, at_completion)
        )
        error = backend.try_save(state, None, writer, planner=backend.save_planner(resolve))
        for seen, waiting in at_completion:
            missed = sorted(set(state) - seen)
            require(not missed, f"The future completed before the writer had asked for {missed}.")
            require(not waiting, f"The future completed while another thread was still {where}.")
        if error is not None:
            raise backend.refusal(state, error)
        backend.must_load(state, at)
        backend.trial(where)

    save_held("asking for data", "item")
    save_held("writing", "")


@check(
    "protocol.read-future",
    basis=Basis.DOCUMENTED,
    likely="Reads go on in the background, or `commit_tensor` is never called. Complete the future"
    " after the last `commit_tensor`.",
    only_if=conditions.DCP_LOAD,
    reading=True,
)
def read_future(backend: BackendDriver) -> None:
    """The future from `read_data` completes only when every item has been delivered."""
    backend.watch()
    at = backend.saved(state := generation(1))
    delivered: set[str] = set()
    at_completion: list[tuple[set[str], int]] = []

    def deliver(item: dcp.ReadItem) -> None:
        hook.step("at item")
        delivered.add(item.dest_index.fqn)

    reader = Hooked(
        backend.reader(at), read_data=holding(backend, "item", delivered, at_completion)
    )
    backend.load(poisoned(state), None, reader, planner=backend.load_planner(deliver))
    missed = sorted(set(state) - at_completion[0][0])
    require(not missed, f"The future completed before {missed} were delivered.", Outcome.WRONG_DATA)
    backend.trial("held delivery")


@check(
    "protocol.read-errors-are-raised",
    likely="An exception while reading is caught, or lost on a thread. Raise it, or set it on the"
    " future.",
    reading=True,
)
def read_errors_are_raised(backend: BackendDriver) -> None:
    """An error while any item is delivered makes the load raise."""
    at = backend.saved(state := generation(1))
    for key in state:
        fail = PlannerError(key)
        error = backend.try_load(poisoned(state), at, planner=fail.attach(backend.load_planner()))
        require(fail.fired, f"The reader never called commit_tensor for {key!r}.")
        story = f"The planner raised an error at {fail.key!r}, and the load returned all the same."
        require(error is not None, story, Outcome.WRONG_DATA)
        backend.trial(key)


@check(
    "protocol.one-result-per-item",
    basis=Basis.CUSTOM,
    guarantee="result-per-item",
    likely="Results are given per file, or are kept on the writer. Wrappers and the coordinator"
    " see only what the future holds.",
    only_if=conditions.DCP_SAVE,
)
def one_result_per_item(backend: BackendDriver) -> None:
    """The future from `write_data` holds a list with one WriteResult for each item of the plan."""
    calls: list[tuple[Any, Any]] = []

    def note(method: Callable[..., Any], plan: Any, planner: Any) -> Any:
        future = method(plan, planner)
        future.wait()
        calls.append((list(plan.items), future.value()))
        return future

    for items in (1, 5):
        writer = Hooked(backend.writer(backend.location()), write_data=note)
        backend.save(generation(1, items), None, writer)
        planned, results = calls.pop()
        require(isinstance(results, list), f"The future holds a {type(results).__name__}.")
        for result in results:
            size = getattr(result, "size_in_bytes", None)
            require(
                isinstance(size, Integral) and int(size) >= 0,
                f"A result has size_in_bytes={size!r}.",
            )
        require(
            Counter(result.index for result in results) == Counter(i.index for i in planned),
            f"The plan has {[item.index.fqn for item in planned]}, but the results are for"
            f" {[getattr(result.index, 'fqn', result.index) for result in results]}.",
        )
        backend.trial(items)


@check(
    "protocol.acknowledged-save-loads",
    likely="Something is still buffered, locked or only in memory when `finish` returns.",
    kills=True,
    cost=Cost.LOW,
)
def acknowledged_save_loads(backend: BackendDriver) -> None:
    """Once a save has returned, another process can load it at once.

    It is loaded while the saver lives on, and after the saver is killed as the call returns.
    """
    state = generation(1)
    lives, dies = backend.location(), backend.location()

    def save_and_live() -> None:
        writer = backend.writer(lives)
        atexit.register(id, writer)  # kept alive, so that no finalizer finishes the work
        backend.save(state, lives, writer)

    with backend.start() as saver:
        saver.do(save_and_live)
        with backend.case("The save returned in another process, which is still running."):
            backend.must_load(state, lives)

    def save_and_die() -> None:
        writer = backend.writer(dies)
        backend.save(state, dies, writer)
        os.killpg(0, signal.SIGKILL)

    with backend.start() as saver:
        ending = saver.workers[0].run(save_and_die)
    if ending.status != -signal.SIGKILL:
        raise ending.finding or Violation(Outcome.OTHER, "The saver survived SIGKILL.")
    with backend.case("The save returned, and its process was killed."):
        backend.must_load(state, dies)
