"""A damaged newest step makes the resume raise."""

import os
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = ["manager.damaged-step-falls-back"]


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for step in 1, 2:
            open_accelerator(folder, step).save_state()
        os.truncate(f"{folder}/checkpoints/checkpoint_2/model.safetensors", 1000)
        error = None
        try:
            open_accelerator(folder, 0).load_state()
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step 1 is whole, and the resume raised {error!r}"
