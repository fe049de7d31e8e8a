"""Retention runs before the save and counts failed steps, so the last good one can be deleted."""

import contextlib
import os
import resource
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = ["manager.last-good-step-is-kept"]


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        open_accelerator(folder, 1).save_state()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        for step in 2, 3:
            with contextlib.suppress(Exception):
                open_accelerator(folder, step).save_state()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        left = sorted(os.listdir(f"{folder}/checkpoints"))
    assert "checkpoint_1" in left, f"FAULT: step 1 was deleted, and the failed {left} were kept"
