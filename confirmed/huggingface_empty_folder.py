"""An empty folder, such as a failed save leaves, reads as a checkpoint with no items."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import HuggingFaceStorageReader

TARGETS = ["huggingface"]
CHECKS = ["protocol.missing-checkpoint-raises", "crash.failed-save-commits-nothing"]

if __name__ == "__main__":
    state, planner = {"weight": torch.zeros(4)}, dcp.DefaultLoadPlanner(allow_partial_load=True)
    raised = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            dcp.load(state, storage_reader=HuggingFaceStorageReader(folder), planner=planner)
        except dcp.CheckpointException:
            raised = True
    assert raised, "FAULT: a partial load from an empty folder returned"
