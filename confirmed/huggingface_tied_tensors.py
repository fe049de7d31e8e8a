"""Tied tensors are refused."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["roundtrip.shared-storage"]

if __name__ == "__main__":
    weight = torch.ones(2, 3)
    saved, error = {"embedding": weight, "output": weight}, None
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        try:
            dcp.save(saved, storage_writer=writer)
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: the save of tied tensors raised {error!r}"
