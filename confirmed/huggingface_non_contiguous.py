"""A tensor that is not contiguous is refused."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["roundtrip.views", "roundtrip.source-unchanged", "protocol.save-planner"]

if __name__ == "__main__":
    saved, error = {"weight": torch.ones(2, 3).t()}, None
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        try:
            dcp.save(saved, storage_writer=writer)
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: the save of a transposed tensor raised {error!r}"
