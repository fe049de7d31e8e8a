"""Nothing is fsynced, so a power loss can drop a step that was acknowledged."""

import os
import tempfile
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = ["manager.survives-power-loss"]
synced: list[str] = []


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


def spy(descriptor: int, fsync: Any = os.fsync) -> None:
    synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    fsync(descriptor)


if __name__ == "__main__":
    os.fsync = os.fdatasync = spy
    with tempfile.TemporaryDirectory() as folder:
        step = open_accelerator(folder, 1).save_state()
    assert os.path.realpath(step) in synced, f"FAULT: it fsynced only {synced}"
