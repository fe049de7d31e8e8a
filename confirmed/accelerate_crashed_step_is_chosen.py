"""A step counts as soon as its folder exists. After a kill in a save, the resume picks that step
and raises.
"""

import multiprocessing
import resource
import signal
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

TARGETS = ["accelerate"]
CHECKS = [
    "manager.crashed-save-is-never-chosen",
    "manager.crash-among-overlapping-saves",
    "manager.failed-save-is-never-chosen",
    "manager.half-deleted-step-is-never-chosen",
    "manager.any-history-resumes",
]


def open_accelerator(folder: str, step: int, keep: int = 2) -> Accelerator:
    project = ProjectConfiguration(
        folder, automatic_checkpoint_naming=True, total_limit=keep, iteration=step
    )
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(1024, 1024))
    return accelerator


def die_in_next_large_write() -> None:
    """The kernel kills this process when a file reaches 1 MiB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


def save_and_die(folder: str) -> None:
    accelerator = open_accelerator(folder, 1)
    accelerator.save_state()
    die_in_next_large_write()
    accelerator.save_state()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = multiprocessing.get_context("fork").Process(target=save_and_die, args=[folder])
        job.start()
        job.join(60)
        job.kill()
        assert job.exitcode == -signal.SIGXFSZ, "the job did not get as far as the kill"
        error = None
        try:
            open_accelerator(folder, 0).load_state()
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step 1 is whole, and the resume raised {error!r}"
