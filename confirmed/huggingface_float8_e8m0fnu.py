"""With a `float8_e8m0fnu` tensor, the save returns and nothing loads."""

import sys
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

TARGETS = ["huggingface"]
CHECKS = ["roundtrip.dtypes", "async.tensors-are-staged"]

if __name__ == "__main__":
    saved = {"weight": torch.ones(4), "scale": torch.ones(4).to(torch.float8_e8m0fnu)}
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
