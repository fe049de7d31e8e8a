"""`close` does not report the error of an async save."""

import resource
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.3"]
CHECKS = ["manager.failed-save-is-reported"]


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
        manager = open_manager(folder, async_mode="async")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        manager.save(1)
        error = manager.save_future.exception(60)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        try:
            manager.close()
        except dcp.CheckpointException:
            sys.exit()  # an error is the right answer
    assert error is None, f"FAULT: the save raised {type(error).__name__}, and close() did not"
