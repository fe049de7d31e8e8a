"""The planner's data is not stored."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["protocol.planner-data-recovered"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        saved = dcp.save({"model": {"weight": torch.ones(4)}}, storage_writer=writer).planner_data
        loaded = HuggingFaceStorageReader(folder).read_metadata().planner_data
    assert loaded == saved, f"FAULT: the planner's data {saved} came back as {loaded}"
