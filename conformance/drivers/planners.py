"""Planners that give a backend other items than the default ones do, in a single process."""

import dataclasses
import io
import itertools
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import WriteItemType


class Chunking(dcp.DefaultSavePlanner):
    """Plans each tensor as a grid of chunks, as torch does for a ShardedTensor's local shards."""

    def __init__(self, *steps: int) -> None:
        super().__init__()
        self.steps = steps

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        return dataclasses.replace(plan, items=[c for item in plan.items for c in self.cut(item)])

    def cut(self, item: Any) -> list[dcp.WriteItem]:
        whole, chunks = item.tensor_data, []
        starts = (range(0, size, step) for size, step in zip(whole.size, self.steps, strict=True))
        for start in map(torch.Size, itertools.product(*starts)):
            sizes = map(min, self.steps, (n - at for n, at in zip(whole.size, start, strict=True)))
            data = dataclasses.replace(whole, chunk=ChunkStorageMetadata(start, torch.Size(sizes)))
            index = MetadataIndex(item.index.fqn, start)
            chunks.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return chunks[::-1]

    def resolve_data(self, write_item: Any) -> Any:
        chunk = write_item.tensor_data.chunk
        box = (slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state_dict[write_item.index.fqn][tuple(box)].clone().contiguous()


class Tiling(dcp.DefaultLoadPlanner):
    """Cuts each stored chunk in two along every dimension, and reads the `chosen` tiles."""

    def __init__(self, *chosen: int) -> None:
        super().__init__()
        self.chosen = chosen

    def create_local_plan(self) -> dcp.LoadPlan:
        plan = super().create_local_plan()
        plan.items = [self.tiles(item)[tile] for item in plan.items for tile in self.chosen]
        return plan

    def tiles(self, item: dcp.ReadItem) -> list[dcp.ReadItem]:
        halves = ([(0, n // 3), (n // 3, n - n // 3)] for n in item.lengths)
        boxes = (map(torch.Size, zip(*box, strict=True)) for box in itertools.product(*halves))
        return [
            dataclasses.replace(item, dest_offsets=start, storage_offsets=start, lengths=lengths)
            for start, lengths in boxes
        ]


class RawBytes(dcp.DefaultSavePlanner):
    """Hands over values of type `bytes` as they are, with no torch.save around them."""

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return io.BytesIO(self.state_dict[write_item.index.fqn])


class RawBytesBack(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = value.read()
