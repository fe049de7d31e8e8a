"""What a check can do with any kind of target: get locations, processes and ranks."""

import functools
import os
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from conformance.adapter import Location, Target
from conformance.findings import Broken, Finding, Unsupported
from conformance.rigs import link
from conformance.rigs.gates import Gate
from conformance.rigs.local.folder import Folder
from conformance.rigs.place import Place
from conformance.rigs.provenance import Inspection
from conformance.rigs.s3.remote import Prefix, Wire
from conformance.rigs.snapshots import Area
from conformance.rigs.warm_spawn import prepare_standby
from conformance.rigs.workers import Worker, endings

T = TypeVar("T")

_rebuild: list[Callable[[], Target]] = []


def rebuild_target_with(load: Callable[[], Target]) -> None:
    _rebuild[:] = [functools.cache(load)]


def current_target() -> Target:
    """The target of this fork server. It is never pickled, so it may hold anything."""
    return _rebuild[0]()


class Bench(ABC):
    """Picklable, so a function that is sent to another process may close over it."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.seed = place.seed
        self.timeout = place.pool.timeout
        self.on_s3 = place.gateway is not None

    @abstractmethod
    def inspect(self) -> Inspection:
        """Raise UsageError if the target cannot be built; else say what it is."""

    @abstractmethod
    def touch_storage(self) -> None:
        """Store something, so that the engine can see where it goes."""

    def by_profile(self, quick: T, default: T, thorough: T | None = None) -> T:
        if self.place.profile == "thorough" and thorough is not None:
            return thorough
        return quick if self.place.profile == "quick" else default

    def trial(self, what: object) -> None:
        """Count one judged example, state or fault. Equal values count once."""
        link.record("trial", repr(what))  # the object itself might make the engine import torch

    @contextmanager
    def unless_unsupported(self) -> Iterator[None]:
        """Note a refusal under a declared limit, and go on to the check's other cases."""
        try:
            yield
        except Unsupported as refusal:
            link.record("unsupported", str(refusal))

    def folder(self, *, shared: bool = False) -> Location:
        """A new, empty parent for checkpoints. The `shared` one has the same path in all checks."""
        at = self.place.shared_area if shared else self.place.area / link.unique()
        if shared:
            self.area(at).restore({})
        elif not self.on_s3:
            os.makedirs(at, exist_ok=True)
        return at

    def location(self) -> Location:
        """A location that does not exist yet, alone in its parent."""
        return self.folder() / "checkpoint"

    def area(self, at: Location) -> Area:
        """What is stored under `at`, seen without the target's help."""
        return Prefix(self.wire, at.prefix) if self.on_s3 else Folder(at.uri)

    @property
    def wire(self) -> Wire:
        assert self.place.gateway is not None
        return Wire(self.place.gateway)

    def private_path(self) -> str:
        return os.path.join(self.place.private, link.unique())

    def gate(self) -> Gate:
        return Gate(self.private_path(), self.timeout)

    def remembered(self, name: str, compute: Callable[[], T]) -> T:
        """Compute once what several checks judge."""
        file = Path(self.place.shared_private, f"{name}.pickle")
        if not file.exists():
            file.with_suffix(".new").write_bytes(pickle.dumps(compute()))
            file.with_suffix(".new").replace(file)
        value: T = pickle.loads(file.read_bytes())
        return value

    def start(self, job: Callable[[], Any]) -> Worker:
        return Worker(self.place.pool, job, f"{link.unique()}-")

    def elsewhere(self, job: Callable[[], T]) -> T:
        """Run `job` in a new process that has never used the target, and then kill it."""
        with self.start(job) as worker:
            value: T = worker.ending().result()
        return value

    @contextmanager
    def start_ranks(
        self, world: int, job: Callable[[], Any], *, spawns: bool = False
    ) -> Iterator[list[Worker]]:
        """Start `job` on each rank of a gloo group. A world of 0 is one process with no group.

        `spawns` says that each rank will spawn a process. Only the thorough profile starts it cold.
        """
        warm = spawns and self.place.profile != "thorough"
        lineage, rendezvous = f"{link.unique()}-", self.private_path()
        with ExitStack() as stack:
            jobs: list[Callable[[], Any]] = [
                functools.partial(_as_rank, job, rendezvous, rank, world, self.timeout, warm)
                for rank in range(world)
            ]
            yield [stack.enter_context(Worker(self.place.pool, j, lineage)) for j in jobs or [job]]

    def ranks(self, world: int, job: Callable[[], T], *, spawns: bool = False) -> list[T]:
        """Each rank's result. The first finding ends all ranks."""
        values: dict[int, T] = {}
        broken: Finding | None = None
        with self.start_ranks(world, job, spawns=spawns) as workers:
            for rank, ending in endings(workers):
                if isinstance(ending.finding, Broken):  # perhaps only because a peer has died
                    broken = broken or ending.finding
                elif broken and ending.status is None:
                    raise broken
                else:
                    values[rank] = ending.result()
        if broken:
            raise broken
        return [values[rank] for rank in sorted(values)]


def _as_rank(
    job: Callable[[], T], rendezvous: str, rank: int, world: int, timeout: float, warm: bool
) -> T:
    if warm:
        prepare_standby()
    join_group(rendezvous, rank, world, timeout)
    return job()


def join_group(rendezvous: str, rank: int, world: int, timeout: float) -> None:
    """Make this worker a rank of a gloo group on loopback."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    link.doing("joining the other ranks", slack=max(1, 30 / timeout))
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(rendezvous, world),
        rank=rank,
        world_size=world,
        timeout=timedelta(hours=1),  # the worker's own deadline gives the better report
    )
