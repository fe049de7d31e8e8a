"""A step that is saved again is rewritten in place. After a kill in it, the resume raises."""

import multiprocessing
import resource
import signal
import tempfile

import torch
from transformers import Trainer, TrainingArguments

TARGETS = ["transformers"]
CHECKS = ["manager.step-can-be-saved-again"]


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


def train_twice(folder: str) -> None:
    """The kernel kills this process within Adam's state, which alone is over 6 MiB."""
    train(folder, 1)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 2**20, 6 * 2**20))
    train(folder, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = multiprocessing.get_context("fork").Process(target=train_twice, args=[folder])
        job.start()
        job.join(60)
        job.kill()
        error = None
        try:
            train(folder, 2, resume=True)
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step 1 had been saved, and the resume raised {error!r}"
