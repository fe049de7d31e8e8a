"""An overwrite that fails has already destroyed the old file."""

import contextlib
import resource
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["crash.failed-overwrite-keeps-old"]

if __name__ == "__main__":
    loaded, error = {"weight": torch.zeros(2**20)}, None
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        dcp.save({"weight": torch.ones(2**20)}, storage_writer=writer)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        with contextlib.suppress(dcp.CheckpointException):
            dcp.save({"weight": torch.full([2**20], 2.0)}, storage_writer=writer)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        try:
            dcp.load(loaded, storage_reader=HuggingFaceStorageReader(folder))
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: after a failed overwrite, the load raised {error!r}"
