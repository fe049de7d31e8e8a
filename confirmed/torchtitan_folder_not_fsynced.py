"""No folder is ever fsynced, so a power loss can drop a step that was acknowledged."""

import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.4", "torchtitan 0.3"]
CHECKS = ["manager.survives-power-loss"]
synced: list[str] = []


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


def spy(descriptor: int, fsync: Any = os.fsync) -> None:
    synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    fsync(descriptor)


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.fsync = os.fdatasync = spy
    with tempfile.TemporaryDirectory() as folder:
        manager = open_manager(label, folder, torch.nn.Linear(4, 4), {})
        manager.save(1)
        manager.close()
    assert os.path.realpath(f"{folder}/step-1") in synced, f"FAULT: only {synced} were fsynced"
