"""Any entry with a number in its name is taken for a step. A copy named `checkpoint_5-best` takes a
place in the keep count, and is deleted in its turn.
"""

import os
import shutil
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = ["manager.foreign-entries-are-spared", "manager.foreign-entries-are-ignored"]


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        saved = open_accelerator(folder, 5).save_state()
        shutil.copytree(saved, f"{saved}-best")
        for step in 6, 7:
            open_accelerator(folder, step).save_state()
        left = sorted(os.listdir(f"{folder}/checkpoints"))
    assert "checkpoint_5-best" in left, f"FAULT: checkpoint_5-best was deleted, which leaves {left}"
