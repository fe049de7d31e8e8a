"""Retention takes a copy named `checkpoint-1-best` for a step. It takes a place in the keep count,
and is deleted in its turn.
"""

import os
import shutil
import tempfile

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.foreign-entries-are-spared", "manager.foreign-entries-are-ignored"]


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
        train(folder, 1)
        shutil.copytree(f"{folder}/checkpoint-1", f"{folder}/checkpoint-1-best")
        train(folder, 3, resume=True)
        left = sorted(os.listdir(folder))
    assert "checkpoint-1-best" in left, f"FAULT: checkpoint-1-best was deleted, which leaves {left}"
