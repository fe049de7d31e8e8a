"""Two jobs that save one step share `.metadata.tmp`. The slower one removes the other's `.metadata`
and fails, so a step that was acknowledged is gone.
"""

import contextlib
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.4", "torchtitan 0.3"]
CHECKS = ["manager.two-jobs-lose-nothing"]


def open_manager(label: str, folder: str, model: torch.nn.Module, extra: dict[str, Any]) -> Any:
    settings, more = {}, {"ema": None, "extra_states": extra}
    if label == "torchtitan 0.3":
        settings, more = {"enable": True}, {"dataloader": None, "states": extra}
    optimizer = torch.optim.SGD(model.parameters())
    more |= {
        "optimizers": optimizer,
        "lr_schedulers": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }
    config = CheckpointManager.Config(folder=folder, interval=1, keep_latest_k=2, **settings)
    return CheckpointManager(config, model_parts=[model], sd_adapter=None, **more)


def save(label: str, folder: str) -> None:
    manager = open_manager(label, folder, torch.nn.Linear(4, 4), {})
    with contextlib.closing(manager):
        manager.save(1)


def slow_fsync(descriptor: int, fsync: Any = os.fsync) -> None:
    """The second job saves while the first waits for its metadata to reach the disk."""
    if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".metadata.tmp"):
        os.fsync = fsync
        save(label, folder)
        assert os.path.exists(f"{folder}/step-1/.metadata"), "the second job did not commit"
        acknowledged.append(1)
    fsync(descriptor)


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.fsync, acknowledged = slow_fsync, []
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(dcp.CheckpointException):  # one of the two may be refused
            save(label, folder)
        left = os.listdir(f"{folder}/step-1")
    assert acknowledged, "the second job did not save"
    assert ".metadata" in left, f"FAULT: a save of step 1 returned, and it holds only {left}"
