"""`reset()` moves the metadata to the new location, and the data still goes to the old one, over
what was saved there.
"""

import os
import queue
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

if sys.argv[1:] == ["nvidia-resiliency-ext"]:  # it has a copy of Megatron's writer
    from nvidia_resiliency_ext.checkpointing.async_ckpt import core as async_utils
    from nvidia_resiliency_ext.checkpointing.async_ckpt import filesystem_async
    from nvidia_resiliency_ext.checkpointing.async_ckpt import state_dict_saver as saver
else:
    from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async
    from megatron.core.dist_checkpointing.strategies import state_dict_saver as saver

TARGETS = ["megatron", "nvidia-resiliency-ext"]
CHECKS = [
    "protocol.checkpoint-id",
    "protocol.reuse",
    "protocol.planner-options",
    "protocol.any-history-loads",
    "protocol.time-passes",
    "async.failure-reaches-future",
    "async.repeated-saves",
    "async.bounded-memory",
]

# Megatron asks for a GPU even if all tensors are on the CPU.
torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
filesystem_async._results_queue = queue.Queue()  # spares a helper process


def save(state: dict[str, Any], writer: Any) -> None:
    """As Megatron's `torch_dist` strategy saves."""
    planned = saver.save_state_dict_async_plan(state, writer)
    planned = planned[0] if isinstance(planned[0], tuple) else planned  # Megatron adds plans
    write, preload, arguments = writer.get_save_function_and_args()
    async_utils.AsyncRequest(write, arguments, [], preload_fn=preload).execute_sync()
    saver.save_state_dict_async_finalize(*planned)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        writer = filesystem_async.FileSystemWriterAsync(first)
        save({"step": torch.tensor(1)}, writer)
        writer.reset(second)
        save({"step": torch.tensor(2)}, writer)
        dcp.load({"step": (step := torch.tensor(0))}, checkpoint_id=first)
        files = os.listdir(second)
    assert step == 1, f"FAULT: the first location holds step {step}, and the second only {files}"
