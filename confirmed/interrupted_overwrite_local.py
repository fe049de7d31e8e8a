"""An overwrite that stops before `finish` leaves new data under the old metadata, and tensors load
under each other's names.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["filesystem", "filesystem-threads", "fsspec"]
CHECKS = ["crash.overwrite-is-atomic", "crash.failed-overwrite-keeps-old"]
PAIRS = {
    "filesystem": (dcp.FileSystemWriter, dcp.FileSystemReader),
    "filesystem-threads": (
        lambda at: dcp.FileSystemWriter(at, thread_count=2),
        dcp.FileSystemReader,
    ),
    "fsspec": (FsspecWriter, FsspecReader),
}
OLD, NEW = {"a": 1.0, "b": 2.0}, {"b": 20.0, "a": 10.0}


def tensors(values: dict[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value) for key, value in values.items()}


def save_and_die(writer: Any) -> None:
    writer.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save(tensors(NEW), storage_writer=writer)


if __name__ == "__main__":
    writer, reader = PAIRS[sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]]
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(tensors(OLD), storage_writer=writer(folder))
        job = multiprocessing.get_context("fork").Process(
            target=save_and_die, args=[writer(folder)]
        )
        job.start()
        job.join(60)
        job.kill()
        assert job.exitcode == -signal.SIGKILL, "the job did not get as far as the kill"
        dcp.load(state := tensors({"a": 0.0, "b": 0.0}), storage_reader=reader(folder))
    loaded = {key: tensor.item() for key, tensor in state.items()}
    assert loaded in (OLD, NEW), f"FAULT: {NEW} was saved over {OLD}, and {loaded} loaded"
