"""Without collectives all ranks write one file, and a rank loads another's data."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["distributed.uncoordinated-saves", "distributed.uncoordinated-saves-overlap"]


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


def save_and_load(rank: int, folder: str) -> None:
    writer = HuggingFaceStorageWriter(folder, save_distributed=True)
    state = {"rank": torch.tensor([rank])}
    dcp.save(state, storage_writer=writer, use_collectives=False)
    dist.barrier()
    dcp.load(state, storage_reader=HuggingFaceStorageReader(folder))
    sys.exit(10 + state["rank"].item())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        codes = on_two_ranks(save_and_load, folder)
    assert set(codes) <= {10, 11}, "a rank failed"
    assert codes == [10, 11], f"FAULT: ranks 0 and 1 loaded the data of {[c - 10 for c in codes]}"
