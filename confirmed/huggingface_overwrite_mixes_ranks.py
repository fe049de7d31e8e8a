"""If a rank dies in an overwrite, its old tensors load beside the other ranks' new ones."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

TARGETS = ["huggingface"]
CHECKS = ["crash.overwrite-is-atomic"]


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


def save_twice(rank: int, folder: str) -> None:
    weight = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    writer = HuggingFaceStorageWriter(folder, save_distributed=True)
    dcp.save({"weight": weight}, storage_writer=writer)
    if rank == 1:
        writer.write_data = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save({"weight": weight * 2}, storage_writer=writer)


if __name__ == "__main__":
    loaded = torch.zeros(4)
    with tempfile.TemporaryDirectory() as folder:
        assert on_two_ranks(save_twice, folder)[1] == -signal.SIGKILL
        dcp.load({"weight": loaded}, storage_reader=HuggingFaceStorageReader(folder))
    assert len(loaded.unique()) == 1, f"FAULT: twos saved over ones loaded as {loaded.tolist()}"
