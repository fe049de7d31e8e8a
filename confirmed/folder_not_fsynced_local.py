"""The folder is never fsynced, so a power loss can drop the files of a save that has returned."""

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["filesystem", "filesystem-threads", "fsspec", "huggingface"]
CHECKS = ["crash.survives-power-loss", "crash.any-power-loss-is-safe"]
PAIRS = {
    "filesystem": (dcp.FileSystemWriter, dcp.FileSystemReader),
    "filesystem-threads": (
        lambda at: dcp.FileSystemWriter(at, thread_count=2),
        dcp.FileSystemReader,
    ),
    "fsspec": (FsspecWriter, FsspecReader),
    "huggingface": (
        lambda at: dcp.HuggingFaceStorageWriter(at, save_distributed=True),
        dcp.HuggingFaceStorageReader,
    ),
}
synced: list[str] = []


def spy(descriptor: int, fsync: Any = os.fsync) -> None:
    synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    fsync(descriptor)


if __name__ == "__main__":
    writer, reader = PAIRS[sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]]
    os.fsync = os.fdatasync = spy
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"weight": torch.ones(4)}, storage_writer=writer(folder))
    assert os.path.realpath(folder) in synced, f"FAULT: only {synced} were fsynced"
