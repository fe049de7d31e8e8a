"""Retention goes by file times. If they are out of order, as after a copy, it deletes a newer step
and keeps an older one.
"""

import os
import tempfile
import time

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.file-times-do-not-matter"]


class Model(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).square().mean()}


def train(folder: str, steps: int, resume: bool | str = False) -> Trainer:
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(
        folder, max_steps=steps, save_steps=1, save_total_limit=2, use_cpu=True, **quiet
    )
    trainer = Trainer(Model(1024, 1024), arguments, train_dataset=[{"x": torch.ones(1024)}])
    trainer.train(resume_from_checkpoint=resume)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder, 2)
        for step in 1, 2:  # as if step 2 had been copied first
            os.utime(f"{folder}/checkpoint-{step}", (time.time() - 60 * step,) * 2)
        train(folder, 3, resume=True)
        left = sorted(os.listdir(folder))
    assert "checkpoint-2" in left, f"FAULT: of three steps with a limit of two, {left} are left"
