"""Crashed or failed steps count toward `keep_latest_k`, so every good one can be deleted."""

import contextlib
import os
import resource
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.3"]
CHECKS = ["manager.last-good-step-is-kept", "manager.any-history-resumes"]


def open_manager(folder: str, **settings: Any) -> CheckpointManager:
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1024, 1024)).parameters())
    config = CheckpointManager.Config(
        enable=True, folder=folder, interval=1, keep_latest_k=2, **settings
    )
    states = {
        "optimizers": optimizer,
        "lr_schedulers": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }
    return CheckpointManager(
        config, model_parts=[model], dataloader=None, states={}, sd_adapter=None, **states
    )


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        manager = open_manager(folder)
        manager.save(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        for step in 8, 9:
            with contextlib.suppress(dcp.CheckpointException):
                manager.save(step)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        manager.load()
        manager.save(2)
        manager.close()
        good, left = list(Path(folder).glob("*/.metadata")), sorted(os.listdir(folder))
    assert good, f"FAULT: steps 1 and 2 were deleted, and the failed {left} were kept"
