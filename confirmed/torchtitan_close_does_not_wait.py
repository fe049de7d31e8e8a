"""`close` does not wait for an async save."""

import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.3"]
CHECKS = ["manager.close-finishes-saves"]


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


def slow_disk(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and str(arguments[0]).endswith(".distcp"):
        closed.wait(10)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    closed = threading.Event()
    sys.addaudithook(slow_disk)
    with tempfile.TemporaryDirectory() as folder:
        manager = open_manager(folder, async_mode="async")
        manager.save(1)
        manager.close()
        committed = Path(folder, "step-1", ".metadata").exists()
        closed.set()
        manager.maybe_wait_for_saving()
    assert committed, "FAULT: close() returned before step 1 was committed"
