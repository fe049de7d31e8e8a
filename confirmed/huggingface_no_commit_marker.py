"""There is no commit marker. Without one rank's file, its part is silently left untouched."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

TARGETS = ["huggingface"]
CHECKS = ["crash.new-or-nothing", "crash.commit-is-last", "crash.missing-data-is-noticed"]


def on_two_ranks(work: Callable[[int, str], None], folder: str) -> list[int | None]:
    def main(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
        work(rank, folder)

    with tempfile.TemporaryDirectory() as store:
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in (0, 1)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(60)
            each.kill()
    return [each.exitcode for each in ranks]


def save(rank: int, folder: str) -> None:
    weight = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    writer = HuggingFaceStorageWriter(folder, save_distributed=True)
    dcp.save({"weight": weight}, storage_writer=writer)


if __name__ == "__main__":
    loaded = torch.zeros(4)
    with tempfile.TemporaryDirectory() as folder:
        assert on_two_ranks(save, folder) == [0, 0]
        min(Path(folder).glob("*.safetensors")).unlink()  # as if rank 0 had died before its write
        try:
            dcp.load({"weight": loaded}, storage_reader=HuggingFaceStorageReader(folder))
        except dcp.CheckpointException:
            sys.exit()  # an error is the right answer
    assert loaded.all(), f"FAULT: four ones loaded as {loaded.tolist()}, with no error"
