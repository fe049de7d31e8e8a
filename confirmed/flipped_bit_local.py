"""A flipped bit in a tensor loads without an error."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["filesystem", "filesystem-threads", "fsspec", "huggingface"]
CHECKS = ["crash.corruption-is-detected"]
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

if __name__ == "__main__":
    writer, reader = PAIRS[sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]]
    saved, loaded = torch.arange(1000.0), torch.zeros(1000)
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"weight": saved}, storage_writer=writer(folder))
        for file in Path(folder).iterdir():
            data = bytearray(file.read_bytes())
            if (start := data.find(saved.numpy().tobytes())) >= 0:
                data[start + 2000] ^= 1
                file.write_bytes(data)
        try:
            dcp.load({"weight": loaded}, storage_reader=reader(folder))
        except dcp.CheckpointException:
            sys.exit()  # an error is the right answer
    assert torch.equal(loaded, saved), f"FAULT: 500.0 loaded as {loaded[500]}, with no error"
