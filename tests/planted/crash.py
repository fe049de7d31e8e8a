import contextlib
import ctypes
import io
import multiprocessing
import os
import shutil
import threading

import torch.distributed as dist
from torch.distributed.checkpoint.planner import LoadItemType

from reference_impl import ReferenceReader, ReferenceWriter
from reference_impl.errors import CorruptCheckpointError
from reference_impl.stores.local import make_folder, sync, sync_tree
from tests.planted import breaks
from tests.planted.parts import (
    FixedNames,
    Forgiving,
    Proxy,
    WithStore,
    done,
    folder_of,
    in_background,
)

libc = ctypes.CDLL(None)


class CommitsFirst(WithStore, ReferenceWriter):
    """Holds its one rank's data in memory, and stores it after the metadata."""

    late = "empty", b""

    def replace(self, store):
        @contextlib.contextmanager
        def create(name):
            yield (buffer := io.BytesIO())
            self.late = name, buffer.getvalue()

        def publish(name, data):
            store.publish(name, data)
            with store.create(self.late[0]) as file:
                file.write(self.late[1])

        alone = not dist.is_initialized()
        return {"create": create, "publish": publish} if alone else {}


@breaks("crash.commit-is-last", "unloadable", "metadata could be read", medium="s3")
@breaks("crash.commit-is-last", "unloadable", "metadata could be read")
class MetadataBeforeData(CommitsFirst):
    pass


@breaks("crash.new-or-nothing", "wrong-data", "wrong data without an error")
class ReadsWhatIsThere(Forgiving):
    writer, forgives = CommitsFirst, (FileNotFoundError, CorruptCheckpointError)


@breaks("crash.commit-is-last", "unloadable", r"\(strace\)")
class NativeRenameBeforeData(CommitsFirst):
    """A shell does both steps within one call of Python's, so only strace sees between them."""

    def replace(self, store):
        replaced = super().replace(store)

        def publish(name, data):
            folder = folder_of(self)
            (folder / "m").write_bytes(data)
            (folder / "d").write_bytes(self.late[1])
            assert libc.system(f"cd '{folder}' && mv m {name} && mv d {self.late[0]}".encode()) == 0

        return replaced and replaced | {"publish": publish}


@breaks("crash.failed-write-is-reported", "unloadable", "returned all the same", medium="s3")
@breaks("async.failure-reaches-future", "unloadable", "the future succeeded")
@breaks("async.process-failure-reaches-future", "unloadable", "the future succeeded")
@breaks("crash.failed-write-is-reported", "unloadable", "returned all the same")
class LosesErrorsOnItsThread(ReferenceWriter):
    def write_data(self, plan, planner):
        results, write = [], super().write_data
        in_background(lambda: results.extend(write(plan, planner).value()))()
        return done(results)


@breaks("crash.failed-write-is-reported", "unloadable", "cut short")
class IgnoresShortWrites(WithStore, ReferenceWriter):
    def replace(self, store):
        def publish(name, data):
            with open(folder_of(self) / "new", "wb", buffering=0) as file:
                file.write(data)
            os.replace(file.name, folder_of(self) / name)

        return {"publish": publish}


@breaks("crash.failed-write-is-reported", "hang", "No progress", timeout=3)
class NeverCompletesAfterAnError(ReferenceWriter):
    def write_data(self, plan, planner):
        try:
            return super().write_data(plan, planner)
        except OSError:
            return type(done())()


@breaks("crash.failed-write-is-reported", "hang", "cannot pickle.*another was left waiting")
class RaisesWithItsClient(ReferenceWriter):
    """As a cloud library's errors do, they hold the connection, so torch cannot send them on."""

    def write_data(self, plan, planner):
        try:
            return super().write_data(plan, planner)
        except Exception as error:
            error.connection = threading.Lock()
            raise


@breaks("crash.failed-save-commits-nothing", "unloadable", "metadata could be read")
class CommitsInFinally(ReferenceWriter):
    def write_data(self, plan, planner):
        try:
            return super().write_data(plan, planner)
        except Exception:
            if hasattr(planner, "metadata"):
                self.finish(planner.metadata, [])
            raise


@breaks("crash.retry-succeeds", "refused", "FileExistsError")
class LeavesItsLock(ReferenceWriter):
    def prepare_global_plan(self, plans):
        (folder_of(self) / "lock").touch(exist_ok=False)
        return super().prepare_global_plan(plans)

    def finish(self, metadata, results):
        super().finish(metadata, results)
        (folder_of(self) / "lock").unlink()


@breaks("crash.retry-succeeds", "unloadable", "retry had other values")
class ResumesFilesThatExist(FixedNames):
    def create(self, store, name):
        return io.BytesIO() if name in store.names() else store.create(name)


@breaks("crash.neighbours-survive", "unloadable", "earlier checkpoint")
class ParksItsNeighbours(ReferenceWriter):
    def prepare_global_plan(self, plans):
        self.parked = list(folder_of(self).parent.glob("*/.metadata"))
        for marker in self.parked:
            marker.rename(marker.with_name("parked"))
        return super().prepare_global_plan(plans)

    def finish(self, metadata, results):
        for marker in self.parked:
            marker.with_name("parked").rename(marker)
        super().finish(metadata, results)


class Unclosed(io.BytesIO):
    """A stream that stores what it has when it is collected."""

    def __init__(self, store, name):
        super().__init__()
        self.store, self.name = store, name

    def __exit__(self, kind, *_):
        if kind is None:
            self.close()

    def close(self):
        if not self.closed:
            data = self.getvalue()
            super().close()
            with self.store.create(self.name) as file:
                file.write(data)


@breaks("crash.retry-survives-cleanup", "unloadable", "The retry returned", medium="s3")
@breaks("crash.retry-survives-cleanup", "unloadable", "The retry returned")
class CommitsWhenCollected(FixedNames):
    def create(self, store, name):
        return Unclosed(store, name)


@breaks("crash.missing-data-is-noticed", "wrong-data", "was deleted")
class SkipsMissingFiles(Forgiving):
    forgives = FileNotFoundError


@breaks("crash.corruption-is-detected", "wrong-data", "bit flipped")
class NeverVerifies(ReferenceReader):
    def _fetch(self, source, extent, data, what):
        source.readinto(data)


@breaks("crash.corruption-is-detected", "wrong-data", "bit flipped")
class VerifiesOnlySmallItems(NeverVerifies):
    def _fetch(self, source, extent, data, what):
        fetch = ReferenceReader._fetch if len(data) < 100_000 else NeverVerifies._fetch
        fetch(self, source, extent, data, what)


@breaks("crash.corruption-is-detected", "wrong-data", "own bytes.*bit flipped")
class VerifiesOnlyTensors(ReferenceReader):
    def _transfer(self, source, extent, data, items, planner):
        if items[0].type is not LoadItemType.BYTE_IO:
            return super()._transfer(source, extent, data, items, planner)
        source.readinto(data)
        return planner.load_bytes(items[0], io.BytesIO(data))


@breaks("crash.missing-data-is-noticed", "wrong-data", "plain value.*was deleted")
class TakesValuesForOptional(ReferenceReader):
    def read_data(self, plan, planner):
        values = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        with contextlib.suppress(FileNotFoundError):
            super().read_data(Proxy(plan, items=values), planner)
        tensors = [item for item in plan.items if item.type is LoadItemType.TENSOR]
        return super().read_data(Proxy(plan, items=tensors), planner)


@breaks("crash.failed-overwrite-keeps-old", "unloadable", "An overwrite")
@breaks("crash.overwrite-is-atomic", "unloadable", "An overwrite")
class DeletesTheOldOneFirst(ReferenceWriter):
    def prepare_global_plan(self, plans):
        shutil.rmtree(self.checkpoint_id, ignore_errors=True)
        return super().prepare_global_plan(plans)


@breaks("crash.survives-power-loss", "unloadable", "folder entry step-10/.metadata was never")
class ForgetsTheFolderSync(WithStore, ReferenceWriter):
    def replace(self, store):
        def publish(name, data):
            store.publish("new", data)
            os.replace(folder_of(self) / "new", folder_of(self) / name)

        return {"publish": publish}


@breaks("crash.any-power-loss-is-safe", "unloadable", "An overwrite.*after rename.*never fsynced")
class SyncsDataAfterTheCommit(WithStore, ReferenceWriter):
    """All is durable by the time that it returns."""

    def replace(self, store):
        def create(name):
            make_folder(store.folder)
            return open(store.folder / name, "wb")

        def publish(name, data):
            store.publish(name, data)
            sync_tree(self.checkpoint_id)

        return {"create": create, "publish": publish}


@breaks("crash.any-power-loss-is-safe", "unloadable", "new parent folder.*entry run was never")
class MakesAllFoldersAtOnce(ReferenceWriter):
    def prepare_local_plan(self, plan):
        os.makedirs(self.checkpoint_id, exist_ok=True)
        return super().prepare_local_plan(plan)


@breaks("crash.any-power-loss-is-safe", "unloadable", "has just made.*entry step-10 was never")
class TakesAFolderThatExistsForDurable(WithStore, ReferenceWriter):
    def replace(self, store):
        def publish(name, data):
            with store.create("new") as file:
                file.write(data)
            os.replace(folder_of(self) / "new", folder_of(self) / name)
            sync(self.checkpoint_id)

        return {"publish": publish}


@breaks("crash.survives-power-loss", "unloadable", "step-10/.metadata was never fsynced")
class SyncsBeforeFlushing(WithStore, ReferenceWriter):
    def replace(self, store):
        def publish(name, data):
            store.publish(name, b"")
            with open(folder_of(self) / name, "wb", buffering=1 << 20) as file:
                file.write(data)
                os.fsync(file.fileno())

        return {"publish": publish}


class Forking(WithStore, ReferenceWriter):
    """`in_child(work)` has a child process write each data file."""

    def fork(self, work):
        if pid := os.fork():
            return pid
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)

    def replace(self, store):
        def write(name, data):
            with store.create(name) as file:
                file.write(data)

        @contextlib.contextmanager
        def create(name):
            yield (buffer := io.BytesIO())
            self.in_child(lambda: write(name, buffer.getvalue()))

        return {"create": create}


@breaks("crash.commit-is-last", "unloadable", "SIGXFSZ.*Killed when a file reached")
class TakesAKilledChildForDone(Forking):
    """A child that a signal ends has an exit code below zero."""

    def in_child(self, work):
        if os.waitstatus_to_exitcode(os.waitpid(self.fork(work), 0)[1]) > 0:
            raise OSError("A file could not be written.")


@breaks("crash.large-saves-are-safe", "hang", "Killed when a file reached", timeout=3)
class WaitsForAKilledChild(Forking):
    def in_child(self, work):
        def answer():
            try:
                answers.put(work())
            except OSError as error:
                answers.put(error)

        answers = multiprocessing.get_context("fork").SimpleQueue()
        child = self.fork(answer)
        error = answers.get()
        os.waitpid(child, 0)
        if error:
            raise error
