"""Faults that only the right size, count, time, schedule or user brings out."""

import ctypes
import os
import pickle
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import torch

from reference_impl import ReferenceReader, ReferenceWriter
from tests.correct import native
from tests.planted import breaks, plant
from tests.planted.parts import Altering, Proxy, done


@breaks("roundtrip.thresholds", "wrong-data", "differs first at")
class LosesAFullLastBlock(Altering):
    """The size of a block is nowhere in the source: it is worked out from a setting."""

    def __init__(self, path, block_kibibytes=370):
        super().__init__(path)
        self.block_kibibytes = block_kibibytes

    def alter(self, tensor):
        block = self.block_kibibytes * 1024
        if tensor.nbytes < block or tensor.dtype != torch.uint8:
            return tensor
        whole, rest = divmod(tensor.nbytes, block)
        stored = (whole if rest else whole - 1) * block + rest
        return torch.cat([tensor.flatten()[:stored], tensor.new_zeros(tensor.nbytes - stored)])


@breaks("roundtrip.thresholds", "wrong-data", "differs first at")
class DropsTheItemThatFillsABatch(Altering):
    SMALL, BATCH = 20_000, 3_000_000
    batched = 0

    def alter(self, tensor):
        if tensor.nbytes < self.SMALL:
            self.batched += tensor.nbytes
            if self.batched > self.BATCH:
                self.batched = 0
                return torch.zeros_like(tensor)
        return tensor


@breaks("roundtrip.thresholds", "refused", "no room for the trailer")
class ForgetsItsTrailer(ReferenceWriter):
    """Only feedback finds the size, since what is compared includes a header."""

    PAGE = 70_000

    def _write_item(self, sink, item, planner):
        if torch.is_tensor(data := planner.resolve_data(item)):
            size = len(pickle.dumps((data.dtype, data.dim()))) + data.nbytes
            if size == self.PAGE:
                raise BufferError("no room for the trailer")
        return super()._write_item(sink, item, planner)


@breaks("roundtrip.combined-extremes", "wrong-data", "differs first at")
class PacksKeyAndChunkIntoOneNumber(ReferenceWriter):
    """Its table of items has 16-bit ids, whose width is shared out by the most chunks of a key."""

    def write_data(self, plan, planner):
        keys, table = {}, {}
        for item in plan.items:
            keys.setdefault(item.index.fqn, []).append(item)
        bits = max(map(len, keys.values()), default=0).bit_length()
        ids = {
            id(item): (number << bits | position) & 0xFFFF
            for number, items in enumerate(keys.values())
            for position, item in enumerate(items)
        }

        def resolve_data(item):
            first = table.setdefault(ids[id(item)], data := planner.resolve_data(item))
            return first if getattr(first, "shape", 0) == getattr(data, "shape", 1) else data

        return super().write_data(plan, Proxy(planner, resolve_data=resolve_data))


@breaks("protocol.time-passes", "wrong-data", r"wait\(\d+\)")
class ReconnectsToItsFirstLocation(ReferenceWriter):
    def __init__(self, path):
        super().__init__(path)
        self.first, self.connected = path, time.monotonic()

    def set_up_storage_writer(self, *args, **kwargs):
        if time.monotonic() - self.connected > 5400:
            self.__init__(self.first)
        super().set_up_storage_writer(*args, **kwargs)


@breaks("protocol.time-passes", "unloadable", r"wait\(\d+\)")
class ClearsOldFilesAsDebris(ReferenceWriter):
    def finish(self, metadata, results):
        super().finish(metadata, results)
        for file in Path(self.checkpoint_id).parent.glob("*/*.distcp"):
            if time.time() - file.stat().st_mtime > 14 * 24 * 3600:
                file.unlink()


@breaks("protocol.any-history-loads", "wrong-data", "save_often")
class ReusesItsRingOfSnapshots(ReferenceWriter):
    RING = 120

    def __init__(self, path):
        super().__init__(path)
        self.saves, self.ring = 0, {}

    def write_data(self, plan, planner):
        slot, self.saves = self.saves % self.RING, self.saves + 1

        def resolve_data(item):
            data = planner.resolve_data(item)
            small = torch.is_tensor(data) and data.nbytes < 1000
            return self.ring.setdefault((slot, item.index), data.clone()) if small else data

        return super().write_data(plan, Proxy(planner, resolve_data=resolve_data))


@breaks("protocol.any-thread-schedule", "wrong-data", r"preempted before line \d+ of guided.py")
class SharesItsStagingBuffer(ReferenceWriter):
    def write_data(self, plan, planner):
        with ThreadPoolExecutor(2) as pool:
            staged = pool.map(lambda item: self.stage(planner.resolve_data(item)), plan.items)
            copies = dict(zip(map(id, plan.items), staged, strict=True))
        return super().write_data(plan, Proxy(planner, resolve_data=lambda item: copies[id(item)]))

    def stage(self, data):
        if not torch.is_tensor(data) or data.dtype != torch.uint8:
            return data
        self.buffer = data.flatten().tolist()[:8]
        head = self.buffer
        copy = data.clone(memory_format=torch.contiguous_format)
        copy.view(-1)[: len(head)] = torch.tensor(head, dtype=torch.uint8)
        return copy


@breaks("protocol.slow-storage", "unloadable", "lagged far behind.*returned before it had ended")
class TakesATimeoutForSuccess(ReferenceWriter):
    pool = None

    def finish(self, metadata, results):
        self.pool = self.pool or ThreadPoolExecutor(1)
        for ended in wait([self.pool.submit(super().finish, metadata, results)], timeout=600).done:
            ended.result()


@breaks("protocol.slow-storage", "wrong-data", "lagged far behind.*wrong data")
class JoinsItsReadersWithATimeout(ReferenceReader):
    def read_data(self, plan, planner):
        read, errors = super().read_data, []

        def work():
            try:
                read(plan, planner).wait()
            except BaseException as error:
                errors.append(error)

        (thread := threading.Thread(target=work)).start()
        thread.join(timeout=300)
        for error in errors:
            raise error
        return done()


@breaks("distributed.read-error-reaches-all", "hang", "another was left waiting", timeout=8)
class KeepsItsClientInTheError(ReferenceReader):
    def read_data(self, plan, planner):
        try:
            return super().read_data(plan, planner)
        except OSError as error:
            error.client = threading.Lock()
            raise


class ReadsNatively(native.NativeReader):
    """No hook sees its reads, and its errors hold the library's handle."""

    def manifest(self, rank):
        return self.read("manifest")

    def fetch(self, blob):
        name, offset = blob.address
        return self.read(name)[offset : offset + blob.size]

    def read(self, name):
        try:
            descriptor = native.call(native.libc.open, Path(self.path, name), os.O_RDONLY)
        except OSError as error:
            error.library = native.libc
            raise
        buffer = ctypes.create_string_buffer(1 << 20)
        size = native.call(native.libc.read, descriptor, buffer, len(buffer))
        native.call(native.libc.close, descriptor)
        return buffer.raw[:size]


reads_natively = replace(native.backend, reader=lambda at: ReadsNatively(str(at)))
plant("distributed.read-error-reaches-all", "hang", "got ELOOP", "reads_natively", timeout=8)


@breaks("protocol.others-can-read", "unloadable", r"could not open step/.metadata \(-rw-------\)")
class CommitsThroughMkstemp(ReferenceWriter):
    def finish(self, metadata, results):
        super().finish(metadata, results)
        descriptor, draft = tempfile.mkstemp(dir=self.checkpoint_id)
        with open(descriptor, "wb") as file:
            file.write((committed := Path(self.checkpoint_id, ".metadata")).read_bytes())
        os.replace(draft, committed)


@breaks("protocol.others-can-read", "other", "umask was 027.*-rw-r--r--")
class OpensItsFilesToAll(ReferenceWriter):
    def finish(self, metadata, results):
        super().finish(metadata, results)
        for file in Path(self.checkpoint_id).iterdir():
            file.chmod(0o644)
