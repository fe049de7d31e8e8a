"""After a rollback, the highest abandoned step wins the next resume."""

import os
import shutil
import tempfile

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

TARGETS = ["transformers"]
CHECKS = ["manager.new-work-survives-rollback"]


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
        shutil.copytree(f"{folder}/checkpoint-1", early := f"{folder}/early")
        train(folder, 4, resume=True)
        train(folder, 2, resume=early)
        chosen = os.path.basename(get_last_checkpoint(folder))
    assert chosen == "checkpoint-2", f"FAULT: step 2 was saved last, and a resume takes {chosen}"
