"""If TMPDIR is on another file system, the "atomic" save copies over `last.ckpt` in place. A kill
or a full disk tears it, and the resume raises.

The checkpoints go to /dev/shm, which stands for the other file system.
"""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from typing import Any

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

TARGETS = ["lightning", "with_lightning.py"]
CHECKS = [
    "manager.crashed-save-is-never-chosen",
    "manager.crash-among-overlapping-saves",
    "manager.failed-save-is-never-chosen",
    "manager.half-deleted-step-is-never-chosen",
    "manager.last-good-step-is-kept",
    "manager.step-can-be-saved-again",
    "job.rerun-ends",
    "job.survives-a-second-crash",
    "job.survives-a-lost-rank",
    "job.survives-failed-writes",
]


def fit(folder: str, steps: int, resume: str | None = None) -> lightning.Trainer:
    saves = ModelCheckpoint(
        folder,
        "{step}",
        monitor="step",
        mode="max",
        save_top_k=2,
        save_last=True,
        every_n_train_steps=1,
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], **quiet)
    trainer.fit(BoringModel(), ckpt_path=resume)
    return trainer


def die_in_write_of_last(event: str, arguments: tuple[Any, ...]) -> None:
    """The kernel kills this process when it has written 500 bytes of that file."""
    if event == "open" and str(arguments[0]).endswith("last.ckpt") and arguments[2] & os.O_TRUNC:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))


def fit_and_die(folder: str, temporary: str) -> None:
    tempfile.tempdir = temporary
    fit(folder, 1)
    sys.addaudithook(die_in_write_of_last)
    fit(folder, 2, "last")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        tempfile.TemporaryDirectory() as other,
    ):
        assert os.stat(folder).st_dev != os.stat(other).st_dev, "set TMPDIR to a disk"
        job = multiprocessing.get_context("fork").Process(target=fit_and_die, args=[folder, other])
        job.start()
        job.join(60)
        job.kill()
        error = None
        try:
            fit(folder, 3, "last")
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step=1.ckpt is whole, and the resume raised {error!r}"
