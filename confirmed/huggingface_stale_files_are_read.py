"""Files of an earlier attempt's other ranks are read as part of the retry."""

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
CHECKS = ["crash.retry-succeeds"]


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


def save_and_die(rank: int, folder: str) -> None:
    weight = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    writer = HuggingFaceStorageWriter(folder, save_distributed=True)
    writer.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save({"weight": weight}, storage_writer=writer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        assert on_two_ranks(save_and_die, folder)[0] == -signal.SIGKILL
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        dcp.save({"weight": torch.zeros(4)}, storage_writer=writer)
        # Which chunk wins a load depends on the order of the folder's listing.
        stored = HuggingFaceStorageReader(folder).read_metadata().state_dict_metadata["weight"]
    assert len(stored.chunks) == 1, f"FAULT: the retry saved one chunk, and has {stored.chunks}"
