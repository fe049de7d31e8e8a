"""Azure's errors hold a traceback, so torch cannot send them to other ranks, which wait on."""

import asyncio
import contextlib
import multiprocessing
import socket
import tempfile
from typing import Any

import adlfs  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

TARGETS = ["fsspec-azure"]
CHECKS = ["crash.failed-write-is-reported", "crash.failed-save-commits-nothing"]


def rank_of_two(rank: int, folder: str, port: int, ended: Any, over: Any) -> None:
    sleep = asyncio.sleep
    asyncio.sleep = lambda delay, result=None: sleep(0, result)  # spares a minute of retries
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    account = f"AccountName=account;AccountKey=a2V5;BlobEndpoint=http://127.0.0.1:{port}/account"
    writer = FsspecWriter(f"{folder}/checkpoint")  # rank 0's storage works
    if rank == 1:
        writer = FsspecWriter("abfs://bucket/checkpoint", connection_string=account)
    with contextlib.suppress(BaseException):
        dcp.save({f"w{rank}": torch.ones(2)}, storage_writer=writer)
    ended[rank].set()
    over.wait(120)  # a training loop may go on after a failed save


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ended, over = [fork.Event(), fork.Event()], fork.Event()
    with tempfile.TemporaryDirectory() as folder, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        shared = (folder, deaf.getsockname()[1], ended, over)
        ranks = [fork.Process(target=rank_of_two, args=(rank, *shared)) for rank in (0, 1)]
        for rank in ranks:
            rank.start()
        failed, told = ended[1].wait(90), ended[0].wait(5)
        for rank in ranks:
            rank.kill()
            rank.join()
    assert failed, "rank 1's save did not end"
    assert told, "FAULT: rank 1's save has raised, and 5 s later rank 0 still waits"
