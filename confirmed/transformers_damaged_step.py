"""A damaged newest step makes the resume raise."""

import os
import tempfile

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.damaged-step-falls-back"]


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
        os.truncate(f"{folder}/checkpoint-2/model.safetensors", 1000)
        error = None
        try:
            train(folder, 3, resume=True)
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step 1 is whole, and the resume raised {error!r}"
