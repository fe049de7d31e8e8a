"""Crashed steps count toward `save_total_limit`, so retention deletes good ones in their place."""

import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Callable

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.last-good-step-is-kept"]


class Model(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).square().mean()}


def train(folder: str, steps: int) -> None:
    """It saves its last step alone."""
    quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(
        folder, max_steps=steps, save_steps=steps, save_total_limit=2, use_cpu=True, **quiet
    )
    Trainer(Model(1024, 1024), arguments, train_dataset=[{"x": torch.ones(1024)}]).train()


def train_and_die(folder: str, steps: int) -> None:
    """The kernel kills this process when a file reaches 1 MiB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    train(folder, steps)


def run(work: Callable[[str, int], None], folder: str, steps: int) -> int | None:
    job = multiprocessing.get_context("fork").Process(target=work, args=[folder, steps])
    job.start()
    job.join(60)
    job.kill()
    return job.exitcode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        assert run(train, folder, 1) == 0, "the first job failed"
        assert run(train_and_die, folder, 2) == -signal.SIGXFSZ, "it did not get as far as the kill"
        assert run(train, folder, 3) == 0, "the last job failed"
        left = sorted(os.listdir(folder))
    assert "checkpoint-1" in left, f"FAULT: steps 1 and 3 were whole, and {left} are left"
