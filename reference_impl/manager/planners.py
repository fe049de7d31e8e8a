"""What the manager puts between DCP and a backend, to learn whether each item was handled."""

import io
import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from reference_impl.manager import evidence


class WatchedWriter:
    """Stands in for a writer. torch's own can lose a thread's error, and commit without it."""

    def __init__(self, writer: dcp.StorageWriter) -> None:
        self._writer = writer
        self.doubt: str | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        written = {getattr(result, "index", None) for rank in results for result in rank or ()}
        if lost := [index.fqn for index in evidence.planned(metadata) if index not in written]:
            self.doubt = f"the writer reported no result for {lost[:5]}"
        self._writer.finish(metadata=metadata, results=results)


class ValuePlanner(dcp.DefaultLoadPlanner):
    """Collects non-tensor values; where torch itself puts them differs by release.

    Each tensor that `discarded` names is read into a new one on `device`, and dropped.
    """

    def __init__(self, discarded: Collection[str], device: str) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.values: dict[str, Any] = {}
        self._discarded, self._device = discarded, device
        self._planned: list[ReadItem] = []
        self._resolved: list[ReadItem] = []  # lists, since a reader may use threads
        self._committed: list[ReadItem] = []

    def create_local_plan(self) -> dcp.LoadPlan:
        plan = super().create_local_plan()
        self._planned = list(plan.items)
        return plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.values[read_item.dest_index.fqn] = torch.load(value, weights_only=False)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        self._resolved.append(read_item)
        target: torch.Tensor = super().resolve_tensor(read_item)
        if read_item.dest_index.fqn not in self._discarded:
            return target
        return torch.empty(target.shape, dtype=target.dtype, device=self._device)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        self._committed.append(read_item)

    def require_all(self, location: str) -> None:
        """A reader that loses an error would leave a target with whatever was in its memory."""
        lacking: dict[str, int] = {}
        for sign, items in (1, self._planned), (-1, self._committed or self._resolved):
            for item in items:
                name, is_value = item.dest_index.fqn, item.type == LoadItemType.BYTE_IO
                count = int(name not in self.values) if is_value else math.prod(item.lengths)
                lacking[name] = lacking.get(name, 0) + sign * count
        if names := [name for name, count in lacking.items() if count > 0]:
            raise OSError(f"the reader returned without delivering {names[:5]} from {location}")
