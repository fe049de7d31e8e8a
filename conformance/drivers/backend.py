"""A writer and reader pair, as a check drives it: through dcp.save and dcp.load."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from conformance.adapter import Backend, Location
from conformance.drivers.provenance import Inspection, inspected
from conformance.drivers.workspace import Workspace, calling, current_target
from conformance.errors import UsageError
from conformance.findings import Finding, Unsupported, Violation, describe, raised, require
from conformance.process import channel
from conformance.process.jobs import Job
from conformance.results import Outcome
from conformance.states.comparison import leaves, must_equal, poisoned
from conformance.states.features import features, size_in_bytes
from conformance.states.generations import State, generation

T = TypeVar("T")

_BYTES_PER_TIMEOUT = 64 << 20
_readers: list[Job] = []


class BackendDriver(Workspace):
    @property
    def adapter(self) -> Backend:
        adapter: Backend = current_target()
        return adapter

    def writer(self, at: Location) -> Any:
        with calling("Building the writer"):
            return self.adapter.writer(at)

    def reader(self, at: Location) -> Any:
        with calling("Building the reader", Outcome.UNLOADABLE):
            return self.adapter.reader(at)

    def try_save(
        self, state: State, at: Location | None, writer: Any = None, **options: Any
    ) -> BaseException | None:
        """Save with `writer`, or with a new one for `at`. Returns what the save raised."""
        self.announce("saving", state)
        try:
            if writer is None:
                assert at is not None
                writer = self.adapter.writer(at)
            dcp.save(state, storage_writer=writer, **options)
        except BaseException as error:
            return error
        return None

    def save(self, state: State, at: Location | None, writer: Any = None, **options: Any) -> None:
        if (error := self.try_save(state, at, writer, **options)) is not None:
            raise self.refusal(state, error)

    def refusal(self, state: State, error: BaseException, *uses: str) -> Finding:
        """What it means that a save raised: a declared limit, or else a violation."""
        if dist.is_initialized() and dist.get_world_size() > 1:
            uses += ("multiple-ranks",)
        if limits := features(state).union(uses).intersection(self.limits):
            return Unsupported(f"Limit {min(limits)}: the save raised {describe(error)}")
        return raised(Outcome.REFUSED, "The save", error)

    def try_load(
        self, into: State, at: Location | None, reader: Any = None, **options: Any
    ) -> BaseException | None:
        """Load with `reader`, or with a new one for `at`. Returns what the load raised."""
        self.announce("loading", into)
        try:
            if reader is None:
                assert at is not None
                reader = self.adapter.reader(at)
            dcp.load(into, storage_reader=reader, **options)
        except BaseException as error:
            return error
        return None

    def load(self, into: State, at: Location | None, reader: Any = None, **options: Any) -> State:
        if (error := self.try_load(into, at, reader, **options)) is not None:
            raise raised(Outcome.UNLOADABLE, "The load", error)
        return into

    def must_load(
        self, expected: State, at: Location | None, reader: Any = None, **options: Any
    ) -> None:
        """A load into a poisoned target gives exactly `expected`.

        A check's plain loads happen on the other host.
        """

        def load() -> None:
            must_equal(expected, self.load(poisoned(expected), at, reader, **options))

        absolute = at is not None and at.uri.startswith(self.medium.root.uri)
        self.afar(load) if absolute and reader is None and not options else load()

    def afar(self, command: Callable[[], T]) -> T:
        """In this check's reader on the other host: one process, which never saves.

        A job's process is elsewhere already, and runs the command itself.
        """
        if not channel.is_check() or dist.is_initialized():
            return command()
        job = _readers.pop() if _readers else self.start()
        try:
            return job.do(command)
        except Violation as violation:
            if violation.outcome in (Outcome.HANG, Outcome.CRASH):
                job.close()
            raise
        finally:
            _readers.extend([job] * (not job.workers[0].line.closed))

    def must_list(self, expected: State, at: Location) -> None:
        """The metadata names no item that `expected` lacks."""
        with calling("read_metadata()", Outcome.UNLOADABLE):
            listed = set(self.reader(at).read_metadata().state_dict_metadata)
        stale = sorted(listed - {key for key, _ in leaves(expected)})
        require(not stale, f"The metadata also lists {stale}, of another save.", Outcome.WRONG_DATA)

    def loads_or_raises(self, expected: State, at: Location) -> bool:
        """Like `must_load`, but the load may raise. Returns whether it loaded."""
        target = poisoned(expected)
        if self.try_load(target, at) is not None:
            return False
        must_equal(expected, target)
        return True

    def round_trip(self, state: State) -> Location:
        at = self.location()
        self.save(state, at)
        self.must_load(state, at)
        return at

    def is_committed(self, at: Location) -> bool:
        """Whether a new reader finds metadata, which is how a manager picks its resume point."""
        channel.doing("reading the metadata")
        try:
            return bool(self.adapter.reader(at).read_metadata())
        except BaseException:
            return False

    def announce(self, what: str, state: State) -> None:
        """Restart the deadline, with more time for a large state."""
        size = size_in_bytes(state)
        if size > 1 << 20:
            channel.record("bytes", size)
        channel.doing(what, slack=1 + size // _BYTES_PER_TIMEOUT + len(state) // 250)

    def touch_storage(self) -> None:
        self.save(generation(1), self.location())

    def inspect(self) -> Inspection:
        return inspected(
            writer=self._inspect("writer", dcp.StorageWriter, BaseException),
            # A reader may refuse a location that holds no checkpoint.
            reader=self._inspect("reader", dcp.StorageReader, TypeError | ImportError | NameError),
        )

    def _inspect(self, role: str, base: type, fatal: Any) -> object:
        channel.doing(f"building the {role}")
        at = self.location()
        try:
            built = getattr(self.adapter, role)(at)
        except UsageError:
            raise
        except BaseException as error:
            if not isinstance(error, fatal):
                return None
            remedy = f"Pass its arguments with --{role}-arg NAME=VALUE, or fix the adapter."
            if isinstance(error, ImportError):
                remedy = "Install the missing package beside dcp-conformance."
            raise UsageError(f"Building the {role} raised {describe(error)}\n{remedy}") from None
        # torch needs only the methods, so a proxy that is no subclass is as good.
        missing = sorted(m for m in vars(base)["__abstractmethods__"] if not hasattr(built, m))
        if missing:
            raise UsageError(
                f"The {role} is a {type(built).__name__}, which is not a {base.__name__}: it has"
                f" no {missing[0]}(). Name a class derived from torch's {base.__name__}."
            )
        return built
