"""Generated histories of a backend in two long-lived processes, against a model."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from hypothesis import strategies as st

from conformance import compat, profiles
from conformance.adapter import Backend, Location, takes, takes_any_planner
from conformance.checks.histories import Action, History, explore
from conformance.checks.registry import check
from conformance.drivers.async_saves import begin
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import PlannerError
from conformance.faults.time_passing import SimulatedTime, waits
from conformance.findings import Violation, after
from conformance.media import Feature
from conformance.process import channel
from conformance.results import Cost
from conformance.states.comparison import poisoned
from conformance.states.generations import generation
from conformance.states.tensors import values
from conformance.states.training import ROUTES

WAYS = ("new writer", "same writer", "async", "cached plans", "same writer, cached plans")


def _can_cache(adapter: Backend) -> bool:
    return compat.HAS_PLAN_CACHING and takes_any_planner(adapter)


class Process:
    """What one of the two keeps between its commands."""

    current: "Process"

    def __init__(self, backend: BackendDriver, number: int) -> None:
        self.backend, self.state = backend, generation(1 + 2 * number, items=3, size=64)
        self.state["w1"] = values((65 << 10, 4), number)  # caches may skip what is under 1 MiB
        self.writer = self.reader = None
        self.changes = self.plans = 0
        Process.current = self

    def change(self, route: str) -> None:
        self.changes += 1
        self.plans += route == "dtype"  # torch's cache takes such a plan for the same one
        ROUTES[route](self.state, self.changes)

    def save(self, at: Location, way: str, over: bool, failing: int | None = None) -> Path | None:
        """A private file with what the location now holds, or None if the save raised."""
        backend, writer, options = self.backend, None, dict[str, Any]()
        (expected := Path(backend.private_path())).write_bytes(channel.dumps(self.state))
        try:
            if "same writer" in way and "writer-reuse" not in backend.limits:
                writer = self.writer = self.writer or backend.writer(at)
                options["checkpoint_id"] = backend.adapter.checkpoint_id(at)
            if failing is not None:
                keys = list(self.state)
                fault = PlannerError(keys[failing % len(keys)])
                options["planner"] = fault.attach(backend.save_planner())
            elif "cached plans" in way and _can_cache(backend.adapter):
                kind = type(f"Caching{self.plans}", (dcp.DefaultSavePlanner,), {})
                options["planner"] = kind(enable_plan_caching=True)
            can_be_async = backend.saves_async and "async-saves" not in backend.limits
            if way == "async" and failing is None and can_be_async:
                begin(backend, self.state, at).must_succeed()
            else:
                backend.save(self.state, at, writer, **options)
        except Violation:
            if not over and failing is None:
                raise
            self.plans += 1
            return None
        return expected

    def load(self, held: Path, at: Location, same_reader: bool) -> None:
        backend, expected = self.backend, pickle.loads(held.read_bytes())
        if not same_reader:
            backend.must_load(expected, at)
            backend.must_list(expected, at)
            return
        self.reader = self.reader or backend.reader(at)
        backend.must_load_again(
            expected, at, self.reader, checkpoint_id=backend.adapter.checkpoint_id(at)
        )


class Checkpoints(History):
    """The model is what each location must hold. Numbers pick among those locations."""

    def __init__(self, backend: BackendDriver, keeps_time: bool = False) -> None:
        super().__init__()
        self.backend, self.folder = backend, backend.folder()
        self.clock = (
            SimulatedTime(backend, self.folder, _may_age_files(backend)) if keeps_time else None
        )
        spawns = bool(backend.adapter.async_save)
        self.jobs = [self.enter_context(backend.start(host=n, spawns=spawns)) for n in (0, 1)]
        for number, job in enumerate(self.jobs):
            if self.clock:
                self.clock.join(job)
            job.do(partial(_start, backend, number))
        self.holds: dict[Location, Path] = {}
        self.steps = self.turn = 0

    def do(self, command: Callable[[Process], Any]) -> Any:
        result = self.jobs[self.turn].do(lambda: command(Process.current))
        if self.clock:
            self.clock.date_new_files()
        return result

    def wait(self, seconds: int) -> None:
        assert self.clock is not None
        self.clock.let_pass(seconds, self.jobs)

    def pick(self, number: int) -> Location | None:
        return [*self.holds][-1 - number % len(self.holds)] if self.holds else None

    def switch_process(self, _: None) -> None:
        self.turn = 1 - self.turn

    def change(self, route: str) -> None:
        self.do(lambda process: process.change(route))

    def save(self, way: str) -> None:
        self.steps += 1
        self.store(self.folder / f"step-{self.steps}", way)

    def save_often(self, count: int) -> None:
        """Through one writer, and with most tensors frozen."""
        for _ in range(count):
            self.train_and_save(("one tensor", "same writer"))

    def train_and_save(self, route_and_way: tuple[str, str]) -> None:
        self.change(route_and_way[0])
        self.save(route_and_way[1])

    def overwrite(self, number_route_and_way: tuple[int, str, str]) -> None:
        number, route, way = number_route_and_way
        if at := self.pick(number):
            self.change(route)
            self.store(at, way)

    def store(self, at: Location, way: str) -> None:
        over = at in self.holds
        if (held := self.do(lambda process: process.save(at, way, over))) is not None:
            self.holds[at] = held

    def fail_and_retry(self, item_and_way: tuple[int, str]) -> None:
        """A step fails at one item, and is saved again after more training, or is given up."""
        item, way = item_and_way
        if not takes(self.backend.adapter, "save", "planner"):
            return
        self.steps += 1
        at = self.folder / f"step-{self.steps}"
        if (held := self.do(lambda process: process.save(at, way, False, item))) is not None:
            self.holds[at] = held
        elif item % 2:
            self.change("in place")
            self.store(at, way)

    def load(self, number_and_same_reader: tuple[int, bool]) -> None:
        number, same_reader = number_and_same_reader
        if at := self.pick(number):
            expected = self.holds[at]
            with after(f"At {at.uri.rpartition('/')[2]}:"):
                self.do(lambda process: process.load(expected, at, same_reader))

    def delete_oldest(self, _: None) -> None:
        """As retention does, without the backend's help."""
        if len(self.holds) > 1 and self.backend.has(Feature.FILES):
            del self.holds[at := next(iter(self.holds))]
            self.backend.area(at).restore({})

    def conclude(self) -> None:
        backend, holds = self.backend, self.holds

        def load_all() -> None:
            for at, expected in holds.items():
                with after(f"A new process loaded {at.uri.rpartition('/')[2]}."):
                    backend.must_load(pickle.loads(expected.read_bytes()), at)

        with backend.start() as job:
            if self.clock:
                self.clock.join(job)
            job.do(load_all)


def _may_age_files(backend: BackendDriver) -> bool:
    """False for a backend that notes its files' exact times, and takes any change for damage."""

    def loads_a_second_older() -> bool:
        area = backend.area(at := backend.saved(generation(1)))
        stored = area.snapshot()
        area.restore({})
        area.restore({name: replace(each, time=each.time - 10**9) for name, each in stored.items()})
        return backend.try_load(poisoned(generation(1)), at) is None

    return backend.has(Feature.FOLDERS) and backend.remembered("ages", loads_a_second_older)


def _start(backend: BackendDriver, number: int) -> None:
    Process(backend, number)


@check(
    "protocol.any-history-loads",
    likely="Something is remembered from one save to the next: a cache of contents or plans, a"
    " counter, or a reference to an earlier checkpoint. The history shows which actions it takes.",
    extends=["protocol.checkpoint-id", "protocol.reuse", "protocol.overwrite"],
    cost=Cost.HIGH,
)
def any_history_loads(backend: BackendDriver) -> None:
    """After any history, every checkpoint that should exist loads as it was saved.

    Two processes on different hosts save, overwrite, fail, load and delete, through new and reused
    objects. States grow, shrink, and change in place by every route. The first history is a long
    run through one writer, which ends by saving over one location while most tensors are frozen.
    Another has as many saves as the numbers in the backend's code.
    """
    ways, routes, numbers = st.sampled_from(WAYS), st.sampled_from([*ROUTES]), st.integers(0, 5)
    actions: dict[str, st.SearchStrategy[Any]] = {
        "train_and_save": st.tuples(routes, ways),
        "save": ways,
        "overwrite": st.tuples(numbers, routes, ways),
        "fail_and_retry": st.tuples(numbers, ways),
        "load": st.tuples(numbers, st.booleans()),
        "switch_process": st.none(),
        "delete_oldest": st.none(),
    }
    rounds = backend.amount(profiles.ROUNDS_OF_A_LONG_RUN)
    run = [Action("train_and_save", (route, "same writer")) for route in [*ROUTES] * rounds]
    frozen = [Action("overwrite", (0, "one tensor", "same writer")), Action("load", (0, False))]
    turn = [Action("overwrite", (0, "in place", "same writer")), Action("switch_process", None)]
    run += [*frozen * 6 * rounds, *[*turn, Action("load", (0, True))] * 3]
    kept = [Action("train_and_save", ("one tensor", way)) for way in WAYS[:2] * 2]
    kept += [Action("overwrite", (3, "in place", WAYS[0])), *[Action("delete_oldest", None)] * 3]
    counts = [count for count in backend.thresholds().tried_as("saves") if count > 8][-1:]
    long_runs = [[Action("save_often", count + 2)] for count in counts]
    histories = backend.amount(profiles.BACKEND_HISTORIES)
    explore(
        backend,
        partial(Checkpoints, backend),
        actions,
        histories=histories,
        length=30,
        fixed=[run, kept, *long_runs],
    )


@check(
    "protocol.time-passes",
    likely="Something expires: a session that is renewed without the last reset(), a cache, or data"
    " that is cleared by its age although a checkpoint still refers to it.",
    extends=["protocol.any-history-loads"],
    cost=Cost.HIGH,
)
def time_passes(backend: BackendDriver) -> None:
    """Every checkpoint still loads when minutes to weeks pass between the actions of a history.

    Every clock of both processes moves, and on a disk the stored files grow older. Most tensors
    stay unchanged. The waits are just longer than the numbers in the backend's code.
    """
    every, ways = waits(backend.thresholds()), st.sampled_from(WAYS[:3])
    actions: dict[str, st.SearchStrategy[Any]] = {
        "wait": st.sampled_from(every),
        "train_and_save": st.tuples(st.just("one tensor"), ways),
        "overwrite": st.tuples(st.integers(0, 2), st.just("one tensor"), ways),
        "load": st.tuples(st.integers(0, 2), st.booleans()),
        "switch_process": st.none(),
    }
    kinds = [Action("train_and_save", ("one tensor", way)) for way in WAYS[1::-1]]
    kinds += [Action("load", (0, True)), Action("overwrite", (0, "one tensor", "same writer"))]
    chosen = [*backend.sample(every[:-1], backend.amount(profiles.BACKEND_WAITS)), every[-1]]
    run = [action for seconds in chosen for action in (*kinds, Action("wait", seconds))]
    explore(
        backend,
        partial(Checkpoints, backend, keeps_time=True),
        actions,
        histories=backend.amount(profiles.TIMED_HISTORIES),
        length=24,
        fixed=[[*run, *kinds]],
    )
