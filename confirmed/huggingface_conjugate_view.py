"""A conjugated view loses its sign."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["roundtrip.conjugate-views"]

if __name__ == "__main__":
    saved, loaded = torch.tensor([1 + 2j]).conj(), torch.tensor([0j])
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        dcp.save({"z": saved}, storage_writer=writer)
        dcp.load({"z": loaded}, storage_reader=HuggingFaceStorageReader(folder))
    assert torch.equal(loaded, saved), f"FAULT: {saved.item()} loaded as {loaded.item()}"
