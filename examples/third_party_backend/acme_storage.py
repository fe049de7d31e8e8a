"""A small storage backend: one data file a rank, and an index that is replaced in one step.

Data files never reuse a name, so the index names a whole checkpoint at every instant.
"""

import errno
import hashlib
import io
import os
import pickle
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

T = TypeVar("T")

INDEX = "index"
SUFFIX = ".acme"
DIGEST_BYTES = 32


class InFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self.folder = Path(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in str(checkpoint_id)

    def prepare_local_plan(self, plan: T) -> T:
        return plan

    def prepare_global_plan(self, plans: list[T]) -> list[T]:
        return plans


class AcmeWriter(InFolder, dcp.StorageWriter):
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise NotImplementedError("One index covers all ranks, so a save needs collectives.")
        self.folder.mkdir(parents=True, exist_ok=True)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        name, results = uuid.uuid4().hex + SUFFIX, []
        with open(self.folder / name, "xb") as file:
            for item in plan.items:
                record = sealed(encoded(planner.resolve_data(item)))
                place = (name, file.tell(), len(record))
                results.append(WriteResult(item.index, len(record), place))
                file.write(record)
            sync(file)
        return completed(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {r.index: r.storage_data for rank in results for r in rank}
        draft = self.folder / (uuid.uuid4().hex + SUFFIX)
        with open(draft, "xb") as file:
            file.write(sealed(pickle.dumps(metadata)))
            sync(file)
        # The data files' names must be on disk before the index that needs them.
        sync_folder(self.folder)
        for folder in self.folder.resolve().parents:
            try:
                sync_folder(folder)
            except OSError as error:  # a folder that refuses is not one that this save has made
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS):
                    raise
        draft.replace(self.folder / INDEX)
        sync_folder(self.folder)
        needed = {name for name, _, _ in metadata.storage_data.values()}
        for name in os.listdir(self.folder):
            if name.endswith(SUFFIX) and name not in needed:
                with suppress(OSError):  # the save is committed, and the next one tries again
                    os.unlink(self.folder / name)


class AcmeReader(InFolder, dcp.StorageReader):
    def read_metadata(self) -> dcp.Metadata:
        metadata: dcp.Metadata = pickle.loads(unsealed((self.folder / INDEX).read_bytes(), INDEX))
        return metadata

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self.places = metadata.storage_data

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            name, offset, length = self.places[item.storage_index]
            with open(self.folder / name, "rb") as file:
                file.seek(offset)
                data = io.BytesIO(unsealed(file.read(length), name))
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, data)
                continue
            stored = torch.load(data, weights_only=True)
            for dim, box in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                stored = stored.narrow(dim, *box)
            target = planner.resolve_tensor(item).detach()
            target.copy_(stored)
            planner.commit_tensor(item, target)
        return completed(None)


def encoded(data: torch.Tensor | io.BytesIO) -> bytes:
    if isinstance(data, io.BytesIO):
        return data.getvalue()
    buffer = io.BytesIO()
    # Without the clone, torch.save would store all the memory that a view looks into.
    torch.save(data.detach().cpu().resolve_conj().resolve_neg().clone(), buffer)
    return buffer.getvalue()


def sealed(data: bytes) -> bytes:
    return hashlib.sha256(data).digest() + data


def unsealed(record: bytes, name: str) -> bytes:
    digest, data = record[:DIGEST_BYTES], record[DIGEST_BYTES:]
    if hashlib.sha256(data).digest() != digest:
        raise OSError(f"The checkpoint's file {name} is damaged.")
    return data


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def completed(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
