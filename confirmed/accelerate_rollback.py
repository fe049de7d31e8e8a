"""After a rollback, retention deletes new steps and keeps abandoned ones."""

import os
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = ["manager.new-work-survives-rollback"]


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for step in 10, 20:
            open_accelerator(folder, step).save_state()
        open_accelerator(folder, 11).load_state(f"{folder}/checkpoints/checkpoint_10")
        for step in 11, 12:
            open_accelerator(folder, step).save_state()
        left = sorted(os.listdir(f"{folder}/checkpoints"))
    assert "checkpoint_11" in left, f"FAULT: after saves of 11 and 12, {left} are left"
