"""If `scheduler.pt` or `optimizer.pt` is missing or cannot be reached, as in a half-deleted step, a
resume silently resets Adam's state.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = [
    "manager.damaged-step-is-never-partial",
    "manager.half-deleted-step-is-never-chosen",
    "manager.failed-resume-loses-nothing",
]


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
        Path(folder, "checkpoint-2", "scheduler.pt").unlink()
        try:
            trainer = train(folder, 3, resume=True)
        except (OSError, ValueError):
            sys.exit()  # an error is a right answer
    steps = int(trainer.optimizer.state[trainer.model.weight]["step"])
    assert steps == 3, f"FAULT: at step 3, Adam has counted {steps}"
