"""`FileSystemWriter` with `serialization_format=SAFETENSORS` saves what `FileSystemReader` does not
load.
"""

import tempfile

import safetensors  # noqa: F401  (the writer needs it)
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

TARGETS = ["torch"]
CHECKS = []

if __name__ == "__main__":
    state, error = {"weight": torch.arange(100.0)}, None
    with tempfile.TemporaryDirectory() as folder:
        writer = dcp.FileSystemWriter(folder, serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save(state, storage_writer=writer)
        try:
            dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: the save returned, and the load raised {error!r}"
