"""The scenarios of a backend: first saves and overwrites."""

import os
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch

from conformance import profiles
from conformance.adapter import Location, takes
from conformance.drivers.async_saves import begin
from conformance.drivers.attempts import Attempt
from conformance.drivers.backend import BackendDriver
from conformance.drivers.hooks import stepped
from conformance.drivers.planners import RawBytes, RawBytesBack
from conformance.faults.scenario import CleanRun, Scenario, clean_run
from conformance.findings import NotRun, Raised, Violation
from conformance.media import Feature, hook
from conformance.media.operations import Effect, Fault
from conformance.process import channel
from conformance.process.jobs import Job
from conformance.results import Outcome, Restart
from conformance.states.comparison import differing, fates, poisoned
from conformance.states.generations import State, generation
from conformance.states.shards import sharded
from conformance.states.tensors import noise, values

NEIGHBOURS = {"step-1": 11, "step-100": 13}  # name: generation
LOCATION = "step-10"
_MOST_FATES = 8
_QUICK_STEPS = ("before write_data", "before finish")
_QUICK_ACTIONS = ("403", "503", "outage", "200-error", "truncated")


def _at_item(item: Any) -> None:
    hook.step(f"at item {item.index.fqn}")


def neighbour(name: str) -> State:
    return generation(NEIGHBOURS[name], items=1, size=8)


@dataclass(frozen=True)
class Reloaded:
    """What a new reader got."""

    got: Restart
    committed: bool = False  # it finds metadata
    story: str = ""
    fates: dict[str, str] = field(default_factory=dict)
    error: Raised | None = None

    def must_be(self, *allowed: Restart, after: str = "") -> None:
        if self.got not in allowed:
            each = ", ".join(
                f"{key} {fate}" for key, fate in sorted(self.fates.items())[:_MOST_FATES]
            )
            evidence = f"The tensors: {each}." if each else ""
            outcome = Outcome.UNLOADABLE if self.error else Outcome.WRONG_DATA
            raise Violation(
                outcome, f"{after} {self.story}".strip(), evidence=evidence, error=self.error
            )

    def must_not_be_wrong(self) -> None:
        self.must_be(*set(Restart) - {Restart.WRONG})


@dataclass(frozen=True)
class Save(Scenario[Reloaded]):
    """A save over an old checkpoint, or else a first save beside two neighbours."""

    driver: BackendDriver = field(repr=False)
    fails_reads: ClassVar[bool] = False
    outlives_child: ClassVar[bool] = False  # one scenario is enough to wait a timeout for that
    overwrite: bool = False
    kibibytes: int = 0  # of one large tensor
    items: int = 0  # or else so many small ones

    @property
    def title(self) -> str:
        size = f" of {self.kibibytes / 1024:g} MiB" if self.kibibytes else ""
        size += f" of {self.items} items" if self.items else ""
        ranks = f" on {self.world} ranks" if self.world else ""
        return f"{'an overwrite' if self.overwrite else 'a first save'}{size}{ranks}"

    @property
    def all_ranks_must_raise(self) -> bool:
        return not self.driver.adapter.save  # only dcp's own promises to raise on every rank

    def state(self, number: int) -> State:
        if self.kibibytes:
            large = noise(torch.int32, (self.kibibytes << 6, 4), number)
            return {"w0": large, "w1": values((4, 4), 100 + number)}
        if self.items:
            return {f"w{i}": row.clone() for i, row in enumerate(values((self.items, 4), number))}
        items = (
            2 if self.world or self.one_job else self.driver.amount(profiles.ITEMS_OF_A_FAULTY_SAVE)
        )
        if self.overwrite:
            return generation(number, items, size=1280)
        # Growing sizes, so that a size limit can be hit by any one file, past any buffer.
        return {f"w{i}": values((8, 96 * (i + 1)), 100 * number + i) for i in range(items)}

    @property
    def new(self) -> State:
        return self.state(2)

    def tensors(self) -> list[torch.Tensor]:
        return list(self.new.values())

    def prepare(self, folder: Location) -> None:
        def save_neighbours() -> None:
            for name in NEIGHBOURS:
                self.driver.save(neighbour(name), folder / name)

        if self.overwrite and self.world:
            at = folder / LOCATION
            self.driver.ranks(self.world, lambda: self.driver.save(sharded(self.state(1)), at))
        elif self.overwrite:
            self.driver.save(self.state(1), folder / LOCATION)
        elif self.copyable:
            self.driver.in_new_process(save_neighbours, host=0)

    def can_be_moved(self) -> bool:
        """Whether the neighbours load after a move.

        An overwrite may free data that all copies share.
        """

        def loads_after_a_move() -> bool:
            old, new = self.driver.folder(), self.driver.folder()
            self.driver.save(self.new, old / LOCATION)
            self.driver.area(new).add(self.driver.area(old).snapshot())
            self.driver.area(old).restore({})
            return Save.restart(self, new).got is Restart.NEW

        return not self.overwrite and self.driver.remembered("moves", loads_after_a_move)

    def try_act(
        self, folder: Location, fault: Fault | None, workers_first: bool = False
    ) -> BaseException | None:
        """Save, and return the error, if any.

        With `workers_first`, worker threads get to their items first, wherever the fault hits.
        """
        patience = 0.25 if workers_first or fault is None else 0.0
        if fault and fault.background:
            patience = 5.0
        hook.current().share_work(patience)
        try:
            writer = self.driver.writer(folder / LOCATION)
        except Violation as refusal:  # a constructor may make the folder
            return refusal
        adapter, options = self.driver.adapter, dict[str, Any]()
        if adapter.save and takes(adapter, "save", "planner"):  # it may never call write_data
            options["planner"] = self.driver.save_planner(_at_item)
        writer = stepped(writer, hook.step, items=not options)
        return self.driver.try_save(sharded(self.new), None, writer, **options)

    def act(self, folder: Location, fault: Fault | None) -> object:
        error = self.try_act(folder, fault)
        if self.world:
            channel.doing("cleaning up after a save")
        if fault and isinstance(error, Violation):  # from the constructor, which may connect
            return Attempt(replace(error), early=True)
        if error is not None:
            raise error if isinstance(error, Violation) else self.driver.refusal(self.new, error)
        return None

    def wants(self, fault: Fault) -> bool:
        if fault.rare or (fault.effect is Effect.READS and not (fault.kills or self.fails_reads)):
            return False
        few = not self.driver.amount(profiles.TRIES_EVERY_FAULT)
        if fault.operation is None or fault.rank is None:  # the medium cannot tell ranks apart
            return not few or fault.kills or fault.action in _QUICK_ACTIONS
        at_step = fault.operation.effect is Effect.STEP
        if fault.kills:
            return not (few and fault.size is None) or fault.operation.name in _QUICK_STEPS
        if fault.operation.verb == "item" and fault.background is None:
            return not (few or self.world) or fault.position == 2
        if self.world:
            return at_step and not fault.certain
        return not few or bool(fault.background) or (fault.size or 0) > 1

    def restart(self, folder: Location) -> Reloaded:
        return self.driver.in_new_process(lambda: self.reload(folder / LOCATION, self.new), host=0)

    def must_restart(self, folder: Location) -> None:
        self.reload(folder / LOCATION, self.new).must_be(Restart.NEW, Restart.OLD)

    def reload(self, at: Location, new: State, **options: Any) -> Reloaded:
        committed, old = self.driver.is_committed(at), self.state(1) if self.overwrite else None
        if (error := self.driver.try_load(target := poisoned(new), at, **options)) is not None:
            got = Restart.UNLOADABLE if committed or old else Restart.NOTHING
            found = Raised.of(error)
            return Reloaded(got, committed, f"A fresh reader raised {found}.", error=found)
        if not differing(new, target):
            return Reloaded(Restart.NEW, committed)
        if old and not differing(old, target):
            return Reloaded(Restart.OLD, committed, "A fresh reader got the old checkpoint.")
        story = "A fresh reader loaded wrong data without an error."
        return Reloaded(Restart.WRONG, committed, story, fates(target, new, old))

    def verify(self, clean: CleanRun) -> None:
        """Require that the clean save loads, also from a copy, since crash states are copies."""
        self.restart(clean.folder).must_be(Restart.NEW)
        if not self.copies:
            return
        clean.put_back(clean.before)
        if self.restart(clean.put_back(clean.end)).got is not Restart.NEW or not clean.written():
            raise NotRun(
                "A copy of the files beside and under the location is not the whole checkpoint, so"
                " its crash states cannot be reproduced. Keep all of a checkpoint's data there."
            )


def first_saves(backend: BackendDriver) -> list[Save]:
    return [Save(backend, world) for world in backend.worlds(0, 2)]


def overwrites(backend: BackendDriver) -> list[Save]:
    return [Save(backend, world, overwrite=True) for world in backend.worlds(0, 2)]


@dataclass(frozen=True)
class SaveInNewFolder(Save):
    """A save whose location has no parent yet, or has only just been made."""

    premade: bool = False  # with no fsync, as by a trainer or by a save that was killed

    @property
    def title(self) -> str:
        where = "a folder that its caller has just made" if self.premade else "a new parent folder"
        return f"a first save into {where}"

    def act(self, folder: Location, fault: Fault | None) -> object:
        if self.premade:
            os.mkdir((folder / LOCATION).uri)
        return super().act(self._parent(folder), fault)

    def restart(self, folder: Location) -> Reloaded:
        return super().restart(self._parent(folder))

    def must_restart(self, folder: Location) -> None:
        super().must_restart(self._parent(folder))

    def _parent(self, folder: Location) -> Location:
        return folder if self.premade else folder / "run"


@dataclass(frozen=True)
class SaveOfBytes(Save):
    """A save of a value that is no tensor."""

    raw: bool = False  # a planner hands it over with no torch.save archive around it

    @property
    def title(self) -> str:
        return "a first save of " + ("a planner's own bytes" if self.raw else "a plain value")

    def state(self, number: int) -> State:
        return {"note": random.Random(number).randbytes(1024).hex().encode()}

    def tensors(self) -> list[torch.Tensor]:
        return [torch.tensor(list(self.new["note"]), dtype=torch.uint8)]

    def prepare(self, folder: Location) -> None:
        """It has no neighbours."""

    def act(self, folder: Location, fault: Fault | None) -> None:
        self.driver.save(self.new, folder / LOCATION, **self._planner(RawBytes))

    def reload(self, at: Location, new: State, **options: Any) -> Reloaded:
        return super().reload(at, new, **self._planner(RawBytesBack))

    def _planner(self, kind: type) -> dict[str, Any]:
        return {"planner": kind()} if self.raw else {}


class LiveSave(Save):
    """One of many saves of a process that lives on. It is far cheaper than a `Save`."""

    copyable, one_job = False, True

    @property
    def title(self) -> str:
        return f"{super().title} in a long-lived process"

    def restart(self, folder: Location) -> Reloaded:
        return self.reload(folder / LOCATION, self.new)


class RareErrorSave(LiveSave):
    """A save that meets the variants of each error, which would be too many for a `Save`."""

    def wants(self, fault: Fault) -> bool:
        return fault.rare or (fault.effect is Effect.READS and fault.rank is not None)

    def most(self, what: str) -> int:
        return self.driver.amount(profiles.RARE_ERRORS)


def failing_saves(backend: BackendDriver, overwrite: bool = False) -> list[Save]:
    alone, *on_ranks = overwrites(backend) if overwrite else first_saves(backend)
    return [alone, RareErrorSave(backend, overwrite=overwrite), *on_ranks]


class LargeSave(Save):
    """A save that is too large to copy.

    Faults hit its end, and the operations that a small save lacks.
    """

    copyable, outlives_child = False, True

    @cached_property
    def _small(self) -> Counter[object]:
        small = clean_run(Save(self.driver, overwrite=self.overwrite))
        return Counter((each.verb, each.background) for each in small.operations)

    def verify(self, clean: CleanRun) -> None:
        """`roundtrip.many-items` loads such a save, which can take ten requests for each item."""
        if not self.items:
            super().verify(clean)

    def choose(self, clean: CleanRun, faults: list[Fault]) -> list[Fault]:
        def is_wanted(fault: Fault) -> bool:
            if fault.size is not None:
                return fault.size == max(clean.sizes) // 2 and not self.items
            if fault.operation is None or fault.operation.effect is Effect.STEP:
                last = not fault.kills and fault.position == self.items
                finishing = str(fault) == "before finish" and bool(self.items or is_opaque)
                return finishing or bool(self.items and last)
            usual = self._small[fault.operation.verb, fault.operation.background]
            ends = (usual + 1, counts[fault.operation.verb] - 1, counts[fault.operation.verb])
            novel = (
                counts[fault.operation.verb] > usual and fault.position in ends[bool(self.items) :]
            )
            large = in_one_piece or (fault.operation.opaque and fault.operation.size > 1 << 20)
            return (novel or large) and fault.operation.writes and not fault.rare

        is_opaque = any(each.opaque for each in clean.operations)
        counts = Counter(each.verb for each in clean.operations)
        sent = Counter[object]((e.verb, e.background) for e in clean.operations if e.writes)
        in_one_piece = (  # so that any request may be the large one
            self.driver.has(Feature.BUCKETS) and not self.items and not sent - self._small
        )
        return list(filter(is_wanted, faults))

    def most(self, what: str) -> int:
        return self.driver.amount(
            profiles.FAULTS_IN_A_LONG_SAVE if self.items else profiles.FAULTS_IN_A_LARGE_SAVE
        )


def large_saves(backend: BackendDriver, overwrite: bool = False) -> list[LargeSave]:
    sizes = backend.amount(profiles.LARGE_SAVE_MIB)
    return [LargeSave(backend, overwrite=overwrite, kibibytes=size << 10) for size in sizes]


class AsyncSave(LiveSave):
    @property
    def title(self) -> str:
        return "an async save"

    def start(self) -> Job:
        return self.driver.start(watched=True, spawns=bool(self.driver.adapter.async_save))

    def act(self, folder: Location, fault: Fault | None) -> None:
        begin(self.driver, self.new, folder / LOCATION).must_succeed()

    def wants(self, fault: Fault) -> bool:
        """Only what hits every thread alike, since no hook shares out the work here."""
        return fault.size == 0 or (
            fault.rank is None and fault.effect is Effect.STORES and not (fault.size or fault.rare)
        )

    def most(self, what: str) -> int:
        return self.driver.amount(profiles.ASYNC_WRITE_ERRORS)
