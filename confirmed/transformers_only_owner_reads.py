"""Only its owner can read `model.safetensors`, whatever the umask, so nobody else can resume."""

import os
import stat
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.others-can-read"]


class Model(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).square().mean()}


if __name__ == "__main__":
    os.umask(0o022)
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": "none"}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=1, save_steps=1, use_cpu=True, **quiet)
        Trainer(Model(4, 4), arguments, train_dataset=[{"x": torch.ones(4)}]).train()
        files = Path(folder, "checkpoint-1").iterdir()
        closed = [file.name for file in files if not file.stat().st_mode & stat.S_IROTH]
    assert not closed, f"FAULT: under umask 022, others cannot read {closed}"
