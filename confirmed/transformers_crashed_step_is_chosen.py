"""A step counts as soon as its folder exists. After a kill in a save, the resume picks that step
and raises.
"""

import multiprocessing
import resource
import signal
import tempfile

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers", "with_transformers.py"]
CHECKS = [
    "manager.crashed-save-is-never-chosen",
    "manager.crash-among-overlapping-saves",
    "manager.failed-save-is-never-chosen",
    "manager.any-history-resumes",
    "job.rerun-ends",
    "job.survives-a-second-crash",
    "job.survives-a-lost-rank",
    "job.survives-failed-writes",
    "job.survives-sigterm",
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


def die_in_next_large_write() -> None:
    """The kernel kills this process when a file reaches 1 MiB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


def train_and_die(folder: str) -> None:
    train(folder, 1)
    die_in_next_large_write()
    train(folder, 2, resume=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = multiprocessing.get_context("fork").Process(target=train_and_die, args=[folder])
        job.start()
        job.join(60)
        job.kill()
        assert job.exitcode == -signal.SIGXFSZ, "the job did not get as far as the kill"
        error = None
        try:
            train(folder, 3, resume=True)
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step 1 is whole, and the resume raised {error!r}"
