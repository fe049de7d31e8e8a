"""The DCP side of a backend, which leaves each design to store blobs and publish a manifest."""

import contextlib
import dataclasses
import hashlib
import io
import os
import pickle
import re
import uuid

import torch
from torch.distributed.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

SHARD_NAME = re.compile(r"[0-9a-f]{32}-\d+")


@dataclasses.dataclass(frozen=True)
class Shard:
    """One rank's part of one attempt to save."""

    attempt: str
    rank: int

    @property
    def name(self):
        return f"{self.attempt}-{self.rank}"


@dataclasses.dataclass(frozen=True)
class Blob:
    """Where an item went, and what must come back."""

    address: object
    size: int
    digest: bytes | None
    shard: str = ""


def sweep(folder, needed, unlink=os.unlink):
    # The save is committed by now, so a failure here costs only space.
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if SHARD_NAME.fullmatch(name) and name not in needed:
                unlink(os.path.join(folder, name))


def completed(value):
    future = Future()
    future.set_result(value)
    return future


class Located:
    checksums = False

    def __init__(self, path):
        self.path = os.fspath(path)

    def reset(self, checkpoint_id=None):
        if checkpoint_id:
            self.path = os.fspath(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id):
        path = os.fspath(checkpoint_id)
        return bool(path) and "://" not in path

    def prepare_local_plan(self, plan):
        return plan

    def digest(self, data):
        return hashlib.sha256(data).digest() if self.checksums else None


class Writer(Located, StorageWriter):
    supports_uncoordinated = False

    def store(self, shard, payloads):
        """Store each payload, and yield (address, payload) in order."""
        raise NotImplementedError

    def publish(self, manifest):
        raise NotImplementedError

    def set_up_storage_writer(self, is_coordinator, *args, **kwargs):
        self.lone_rank = None if kwargs.get("use_collectives", True) else kwargs["rank"]
        if self.lone_rank is not None and not self.supports_uncoordinated:
            raise NotImplementedError("this backend needs use_collectives=True")

    def prepare_global_plan(self, plans):
        # Only the rank: with plan caching, a plan serves later saves too.
        return [dataclasses.replace(plan, storage_data=rank) for rank, plan in enumerate(plans)]

    def write_data(self, plan, planner):
        payloads = (self.encode(planner.resolve_data(item)) for item in plan.items)
        self.shard = Shard(uuid.uuid4().hex, plan.storage_data)
        stored = self.store(self.shard, payloads)
        # strict also runs store() to its end, where it flushes and closes.
        pairs = zip(plan.items, stored, strict=True)
        return completed([self.result(item, *where) for item, where in pairs])

    def encode(self, value):
        if isinstance(value, io.BytesIO):
            return value.getvalue()
        buffer = io.BytesIO()
        # Without the clone, torch.save would store all that a view is a view of.
        torch.save(value.detach().cpu().clone(), buffer)
        return buffer.getvalue()

    def result(self, item, address, data):
        shard = self.shard.name if hasattr(self, "shard") else ""
        return WriteResult(
            item.index, len(data), Blob(address, len(data), self.digest(data), shard)
        )

    def finish(self, metadata, results):
        metadata.storage_data = {r.index: r.storage_data for rank in results for r in rank}
        self.needed = {result.storage_data.shard for rank in results for result in rank}
        body = pickle.dumps(metadata)
        self.publish(pickle.dumps((body, self.digest(body))))


class Reader(Located, StorageReader):
    def manifest(self, rank):
        raise NotImplementedError

    def fetch(self, blob):
        raise NotImplementedError

    def read_metadata(self, *args, **kwargs):
        body, digest = pickle.loads(self.manifest(kwargs.get("rank")))
        if self.digest(body) != digest:
            raise OSError(f"the manifest of {self.path} is damaged")
        return pickle.loads(body)

    def set_up_storage_reader(self, metadata, is_coordinator, *args, **kwargs):
        self.blobs = metadata.storage_data

    def prepare_global_plan(self, plans):
        return plans

    def read_data(self, plan, planner):
        for item in plan.items:
            self.deliver(item, self.verified(item), planner)
        return completed(None)

    def verified(self, item):
        blob = self.blobs[item.storage_index]
        data = self.fetch(blob)
        if len(data) != blob.size or self.digest(data) != blob.digest:
            raise OSError(f"{item.storage_index.fqn!r} is damaged in {self.path}")
        return data

    def deliver(self, item, data, planner):
        if item.type == LoadItemType.BYTE_IO:
            planner.load_bytes(item, io.BytesIO(data))
            return
        tensor = torch.load(io.BytesIO(data), weights_only=True)
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            tensor = tensor.narrow(dim, start, length)
        target = planner.resolve_tensor(item).detach()
        if target.shape != tensor.shape:
            raise ValueError(f"stored {tensor.shape}, asked for {target.shape}")
        target.copy_(tensor)
        planner.commit_tensor(item, target)
