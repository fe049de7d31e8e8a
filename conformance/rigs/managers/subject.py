"""A manager, as a check drives it: one job after another on a folder."""

import multiprocessing
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from conformance.adapter import Location, Manager
from conformance.errors import UsageError
from conformance.findings import Violation, after
from conformance.results import Outcome
from conformance.rigs.bench import Bench, current_target
from conformance.rigs.managers.jobs import Job
from conformance.rigs.managers.trainer import Loaded, Trainer
from conformance.rigs.provenance import Inspection, inspected
from conformance.rigs.snapshots import Snapshot
from conformance.states.stamped import Stamp

T = TypeVar("T")


class ManagerSubject(Bench):
    def manager(self) -> Manager:
        target = current_target()
        assert isinstance(target, Manager)
        return replace(target, limits=self.place.limits)

    @property
    def modes(self) -> tuple[bool, ...]:
        """For each way to open the manager, whether it is `open_async`."""
        return (False, True) if self.manager().open_async else (False,)

    def unopened(self, at: Location, background: bool = False, world: int = 1) -> Job:
        spawns = self.remembered(f"spawns {background}", lambda: self._spawns(background))
        return Job(self, self.manager, at, world if self.manager().distributed else 0, spawns)

    def _spawns(self, background: bool) -> bool:
        def probe(trainer: Trainer) -> bool:
            trainer.open(2, background)
            trainer.save(Stamp(1))
            early = multiprocessing.active_children()
            trainer.wait()
            return bool(early or multiprocessing.active_children())

        world = int(self.manager().distributed)
        with Job(self, self.manager, self.folder(), world, spawns=True) as job, suppress(Violation):
            return job.do(probe)
        return True

    @contextmanager
    def job(
        self, at: Location, *, keep: int = 2, background: bool = False, world: int = 1
    ) -> Iterator[Job]:
        with self.unopened(at, background, world) as job:
            job.do(lambda trainer: trainer.open(keep, background))
            yield job

    def run(self, at: Location, *steps: int, keep: int = 2, background: bool = False) -> None:
        """A job that saves these steps, and ends in good order."""
        with self.job(at, keep=keep, background=background) as job:
            job.save(*map(Stamp, steps))
            job.finish()

    def loads(self, at: Location, *steps: int | None, keep: int = 9) -> list[Loaded]:
        """What a restarted job gets from each load. None is a resume.

        Ask for the newest first: a manager may take a load for a rollback, and drop later steps.
        """
        with self.unopened(at) as job:
            if error := job.attempt(lambda trainer: trainer.open(keep, False)):
                return [Loaded("A restart", error=error.partition(" raised ")[2][:-1])] * len(steps)
            return [job.load(step) for step in steps]

    def resume(self, at: Location) -> Loaded:
        return self.loads(at, None)[0]

    def must_hold(self, at: Location, *stamps: Stamp) -> None:
        """A restarted job resumes from the last of these, and can load each by number."""
        newest, *older = reversed(stamps)
        loaded = self.loads(at, None, *(stamp.step for stamp in older))
        for each, stamp in zip(loaded, (newest, *older), strict=True):
            each.must_be(stamp)

    def add(self, at: Location, files: Snapshot) -> None:
        """Put files into the folder, and leave the others as they are."""
        if self.on_s3:
            self.area(at).restore({**self.area(at).snapshot(), **files})
            return
        for name, entry in files.items():
            path = Path(at.uri, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(entry.data)

    def step_name(self, step: int) -> str | None:
        """From the adapter, or else from the one entry that a save names after its step."""
        if named := self.manager().step_name:
            return named(step)
        found = self.remembered("step-name", self._find_step_name)
        return found and f"{found[0]}{step:0{found[1]}d}{found[2]}"

    def _find_step_name(self) -> tuple[str, int, str] | None:
        """What comes before the number, its padded width, and what comes after."""
        self.run(at := self.folder(), 7, 731)
        stored = self.area(at).snapshot()
        for name in sorted(stored, key=lambda name: -len(stored[name].data)):
            if match := re.match(r"(.*?)(?<!\d)(0*731)(?!\d)([^/]*)", name):
                for width in range(1, len(match[2]) + 1):
                    other = f"{match[1]}{7:0{width}d}{match[3]}/"
                    if any(f"{each}/".startswith(other) for each in stored):
                        return match[1], width, match[3]
        return None

    def sample(self, items: Sequence[T], most: int) -> list[T]:
        """At most `most`, evenly spread. The seed picks which."""
        if len(items) <= most:
            return list(items)
        offset = (0.5 + 0.618 * self.seed) % 1
        return [items[int((n + offset) * len(items) / most)] for n in range(most)]

    def touch_storage(self) -> None:
        self.run(self.folder(), 1)

    def inspect(self) -> Inspection:
        try:
            for background in self.modes:
                with self.job(self.folder(), background=background) as job:
                    found = job.do(lambda trainer: inspected(manager=trainer.manager))
                    error = job.attempt(Trainer.wait, Trainer.close)
        except Violation as violation:
            if violation.outcome is not Outcome.REFUSED:
                raise
            raise UsageError(
                f"{violation}\nopen= gets a Location, a dict of states and a keep count. If the"
                " manager needs a process group, set distributed=True."
            ) from None
        if "raised AttributeError" in error:
            raise UsageError(f"{error}\nSay in the adapter how to do that, with wait= or close=.")
        return found


@contextmanager
def in_mode(background: bool, story: str) -> Iterator[None]:
    """Tell what led to a violation, and with which of the adapter's two managers."""
    with after(f"With open_async: {story}" if background else story):
        yield
