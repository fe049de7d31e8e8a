"""Of two chunks of one key from one rank, only the last is stored. The other is silently left
untouched by a load.
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["protocol.several-chunks", "roundtrip.thresholds", "roundtrip.combined-extremes"]


def in_two_shards(tensor: torch.Tensor) -> Any:
    shards = [Shard.from_tensor_and_offsets(tensor[n : n + 2].clone(), [n], 0) for n in (0, 2)]
    return init_from_local_shards(shards, 4)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    loaded = torch.zeros(4)
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        dcp.save({"weight": in_two_shards(torch.ones(4))}, storage_writer=writer)
        dcp.load({"weight": loaded}, storage_reader=HuggingFaceStorageReader(folder))
    assert loaded.all(), f"FAULT: four ones loaded as {loaded.tolist()}, with no error"
