"""One life of a training job: its processes take one command at a time, until they are killed."""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import cloudpickle
import psutil

from conformance import scratch
from conformance.adapter import Location, Manager
from conformance.findings import Broken, Finding, Violation
from conformance.results import Outcome
from conformance.rigs import link
from conformance.rigs.bench import Bench, join_group
from conformance.rigs.gates import eventually
from conformance.rigs.managers import tripwire
from conformance.rigs.managers.mishaps import LocalMishaps, Mishaps, Point, S3Mishaps
from conformance.rigs.managers.trainer import Loaded, Trainer
from conformance.rigs.warm_spawn import prepare_standby
from conformance.rigs.workers import Ending, endings
from conformance.states.stamped import Stamp

T = TypeVar("T")

# A correct manager waits for held writes, so a hold has to give way. It can only end in a pass.
_PATIENCE_SECONDS = 0.3
_PEER_SECONDS = 3.0


class Stopped(Exception):
    """The job has reached the point at which it is to be killed."""


class Job(ExitStack):
    """Leaving the block kills it, children and all.

    `world` 0 means no process group. `spawns` says that the manager may start a process.
    """

    def __init__(
        self, bench: Bench, adapter: Callable[[], Manager], at: Location, world: int, spawns: bool
    ) -> None:
        super().__init__()
        self._action = ""
        self._timeout = bench.timeout
        self._between_polls = 0.01 if bench.on_s3 else 0  # each one takes time from the proxy
        self._lines: list[Connection] = []
        with ExitStack() as undo:
            undo.push(self)
            sockets = os.path.dirname(bench.place.pool.address)
            address = os.path.join(sockets, f"{os.getpid()}-{link.unique().rpartition('-')[2]}")
            self.mishaps: Mishaps = (
                S3Mishaps(bench.wire, at) if bench.on_s3 else LocalMishaps(address)
            )
            self.callback(self.mishaps.close)
            rendezvous, self._workers = bench.private_path(), []
            for rank in range(world or 1):
                os.mkfifo(fifo := bench.private_path())
                self._lines.append(self.enter_context(Connection(os.open(fifo, os.O_RDWR))))
                group = (rendezvous, rank, world)
                life = functools.partial(_live, bench, adapter, at, fifo, address, group, spawns)
                self._workers.append(self.enter_context(bench.start(life)))
            if isinstance(self.mishaps, LocalMishaps):
                self.mishaps.pids = [worker.pid for worker in self._workers]
            self.callback(self._kill)
            undo.pop_all()

    def _answers(
        self, command: Callable[[Trainer], Any], enough: Callable[[], bool] | None = None
    ) -> Iterator[tuple[int, Ending]]:
        """Run `command` on each rank, and yield their endings as they come."""
        for line in self._lines:
            line.send_bytes(cloudpickle.dumps(command))
        held_since: list[float] = []

        def interrupt() -> bool:
            time.sleep(self._between_polls)
            if self._action == "hold" and self.mishaps.held():
                held_since.append(time.monotonic())
                if held_since[-1] - held_since[0] > _PATIENCE_SECONDS:
                    self.arm("")
            return self._action == "stop" and self.mishaps.fired()

        watched = self._action in ("hold", "stop")
        yield from endings(self._workers, interrupt=interrupt if watched else enough)
        if self._action == "stop" and self.mishaps.fired():
            raise Stopped

    def on_each(self, command: Callable[[Trainer], T]) -> list[T]:
        results = {rank: ending.result() for rank, ending in self._answers(command)}
        return [results[rank] for rank in sorted(results)]

    def do(self, command: Callable[[Trainer], T]) -> T:
        return self.on_each(command)[0]

    def attempt(self, *commands: Callable[[Trainer], object]) -> str:
        """What the manager raised, if anything. A hang or a crash is still a violation."""
        try:
            for command in commands:
                self.do(command)
        except Violation as violation:
            if violation.outcome is not Outcome.REFUSED:
                raise
            return violation.happened
        return ""

    def acknowledges(self, stamp: Stamp) -> bool:
        """Whether rank 0 does. Ranks that wait for one that has raised are soon given up on."""

        def save(trainer: Trainer) -> None:
            trainer.save(stamp)
            trainer.wait()

        raised: list[float] = []
        acknowledged = False
        for rank, ending in self._answers(
            save, lambda: bool(raised) and time.monotonic() > raised[0] + _PEER_SECONDS
        ):
            if isinstance(ending.finding, Violation) and ending.finding.outcome is Outcome.REFUSED:
                raised.append(time.monotonic())
            else:
                ending.result()
                acknowledged |= rank == 0
        return acknowledged

    def save(self, *stamps: Stamp) -> None:
        """Save each, and wait for it."""
        for stamp in stamps:
            self.do(saving(stamp))
            self.do(Trainer.wait)

    def load(self, step: int | None = None) -> Loaded:
        first, *others = self.on_each(lambda trainer: trainer.load(step))
        for rank, other in enumerate(others, start=1):
            if (other.stamp, other.wrong) != (first.stamp, first.wrong):
                ours, theirs = (e.error or e.wrong or e.stamp for e in (first, other))
                story = f"{first.call} gave rank 0 {ours}, and rank {rank} {theirs}."
                raise Violation(Outcome.WRONG_DATA, story)
        return first

    def finish(self) -> None:
        self.do(Trainer.close)

    def arm(self, action: str, point: Point | None = None) -> None:
        self._action = action
        self.mishaps.arm(action, point)

    def _kill(self) -> None:
        processes = []
        for worker in self._workers:
            with suppress(psutil.Error):
                leader = psutil.Process(worker.pid)
                processes += [leader, *leader.children(recursive=True)]
        for process in processes:  # all stop first, so that none outlives another to tidy up
            with suppress(psutil.Error):
                process.suspend()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        if not eventually(lambda: all(map(_is_dead, processes)), max(self._timeout, 30)):
            raise Broken("A process of the manager survives SIGKILL.")
        for process in processes:
            scratch.remove_shared_memory(process.pid)


def saving(stamp: Stamp) -> Callable[[Trainer], None]:
    return lambda trainer: trainer.save(stamp)


def _is_dead(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return True


def _live(
    bench: Bench,
    adapter: Callable[[], Manager],
    at: Location,
    fifo: str,
    address: str,
    group: tuple[str, int, int],
    spawns: bool,
) -> None:
    if not bench.on_s3:
        tripwire.install(address, at.uri, group[1])
    # The kill also ends the process that would remove semaphores, so they must be traceable.
    vars(multiprocessing.current_process())["_config"]["semprefix"] = f"/mp-{os.getpid()}"
    if spawns:
        prepare_standby()  # forked now, so that it has the tripwire
    rendezvous, rank, world = group
    if world:
        join_group(rendezvous, rank, world, bench.timeout)
    described = adapter()
    trainer = Trainer(described, at, tensors_only="non-tensor-values" in described.limits)
    commands = Connection(os.open(fifo, os.O_RDONLY))
    while True:
        command = cloudpickle.loads(commands.recv_bytes())
        try:
            link.send("ending", Ending(command(trainer)))
        except Finding as finding:
            link.send("ending", Ending(finding=finding))
