"""With the key `__metadata__`, the save returns and nothing loads."""

import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["roundtrip.odd-keys"]

if __name__ == "__main__":
    saved = {"weight": torch.ones(4), "__metadata__": torch.ones(4)}
    with tempfile.TemporaryDirectory() as folder:
        writer = HuggingFaceStorageWriter(folder, save_distributed=True)
        try:
            dcp.save(saved, storage_writer=writer)
        except dcp.CheckpointException:
            sys.exit()  # a refusal loses nothing
        loaded, error = {"weight": torch.zeros(4)}, None
        try:
            dcp.load(loaded, storage_reader=HuggingFaceStorageReader(folder))
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: the save returned, and the load raised {error!r}"
