"""Retention takes a copy named `step-5-best` for a step, and deletes it."""

import os
import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.3"]
CHECKS = ["manager.foreign-entries-are-spared"]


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
        manager.save(5)
        shutil.copytree(f"{folder}/step-5", f"{folder}/step-5-best")
        for step in 6, 7, 8:
            manager.save(step)
        manager.close()
        left = sorted(os.listdir(folder))
    assert "step-5-best" in left, f"FAULT: step-5-best was deleted, which leaves {left}"
