"""The reference StorageWriter: new data under new names, then one atomic commit."""

import dataclasses
import io
import logging
import uuid
from typing import Any, cast

import torch
import xxhash
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from reference_impl import layout
from reference_impl.located import Located
from reference_impl.stores.base import Sink

logger = logging.getLogger(__name__)

_LARGE_BYTES = 16 << 10  # more than any other part of a tensor's record


class ReferenceWriter(Located, StorageWriter):
    """Writes one data file a rank, to a folder or to S3.

    A location holds the old checkpoint or the new one at every instant, and a save that has
    returned survives power loss. Two saves must not use one location at the same time.
    """

    _lone_rank: int | None = None  # set when ranks save without collectives
    looks_for_files = False  # before the commit; it takes a listing, and is set by the manager
    spares_debris = False  # which, where nothing can be locked, may be another job's save

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._lone_rank = None if kwargs.get("use_collectives", True) else kwargs["rank"]

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._lone_rank is not None and layout.metadata_name() in self._store().names():
            raise FileExistsError(
                f"{self.checkpoint_id} holds a coordinated checkpoint, which every load would"
                " prefer to this uncoordinated save. Save to another location."
            )
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [
            dataclasses.replace(plan, storage_data=rank)
            for rank, plan in enumerate(plans, start=self._lone_rank or 0)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if plan.items:
            # Drawn here and not in the plan, which a caching planner reuses between saves.
            name = layout.data_name(plan.storage_data or 0, uuid.uuid4().hex)
            with self._store().create(name) as sink:
                offset = 0
                for item in plan.items:
                    length, digest, values = self._write_item(sink, item, planner)
                    stored = layout.extent(name, offset, length, digest, values)
                    results.append(WriteResult(item.index, length, stored))
                    offset += length
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {r.index: r.storage_data for rank in results for r in rank}
        metadata.storage_meta = self.storage_meta()
        marker = layout.metadata_name(self._lone_rank)
        files = {extent.relative_path for extent in metadata.storage_data.values()}
        if self.looks_for_files and (lost := files.difference(self._store().names())):
            raise FileNotFoundError(
                f"{self.checkpoint_id} lacks {sorted(lost)[:3]}. All ranks need the same folder,"
                " and no other job may clear it."
            )
        replaced = self._named_by(marker) if self.spares_debris else None
        self._store().publish(marker, layout.encode_metadata(metadata))
        try:
            if replaced is None:
                self._sweep({marker, *files})
            elif replaced - files:
                self._store().delete(replaced - files)
        except Exception:
            logger.warning("Saved %s, but older files remain", self.checkpoint_id, exc_info=True)

    def _write_item(
        self, sink: Sink, item: WriteItem, planner: SavePlanner
    ) -> tuple[int, int, layout.Values | None]:
        data, values = planner.resolve_data(item), None
        stream = DigestingStream(sink)
        try:
            if isinstance(data, torch.Tensor):
                data = compact(data)
                torch.save(data, cast(io.BytesIO, stream))
                if (start := stream.large_writes.get(data.nbytes)) is not None:
                    values = layout.describe_values(data, start)
            else:
                stream.write(data.getbuffer())
        finally:
            if stream.error:
                raise stream.error
        return stream.length, stream.digest.intdigest(), values

    def _named_by(self, marker: str) -> set[str]:
        """The files of the checkpoint that is there now. In doubt none, which costs only space."""
        try:
            old = layout.decode_metadata(self._store().read(marker), self.checkpoint_id)
        except Exception:
            return set()
        return {extent.relative_path for extent in old.storage_data.values()}

    def _sweep(self, keep: set[str]) -> None:
        """Delete what earlier saves left, committed or crashed."""
        store = self._store()
        owners = {name: layout.owner(name) for name in store.names() if name not in keep}
        store.delete(
            name
            for name, rank in owners.items()
            if rank is not None and self._lone_rank in (None, rank)
        )


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own values, in row-major order, in a storage that holds nothing else."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain if plain.untyped_storage().nbytes() == plain.nbytes else plain.clone()


class DigestingStream:
    """Keeps the first error instead of raising it: torch.save would mask it, or abort."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.digest = xxhash.xxh3_64()
        self.length = 0
        self.large_writes: dict[int, int] = {}  # the size of each, and where it began
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        if self.error is None:
            try:
                self._sink.write(data)
            except BaseException as error:
                self.error = error
            self.digest.update(data)
            if len(data) >= _LARGE_BYTES:
                self.large_writes[len(data)] = self.length
            self.length += len(data)
        return len(data)

    def flush(self) -> None:
        """The sink is flushed when its file is closed."""
