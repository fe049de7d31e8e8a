"""A step that is saved again is rewritten in place under its old metadata. After a kill in that
save, the resume raises.
"""

import multiprocessing
import resource
import signal
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.4", "torchtitan 0.3"]
CHECKS = ["manager.step-can-be-saved-again"]


def open_manager(label: str, folder: str, model: torch.nn.Module, extra: dict[str, Any]) -> Any:
    settings, more = {}, {"ema": None, "extra_states": extra}
    if label == "torchtitan 0.3":
        settings, more = {"enable": True}, {"dataloader": None, "states": extra}
    optimizer = torch.optim.SGD(model.parameters())
    more |= {
        "optimizers": optimizer,
        "lr_schedulers": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }
    config = CheckpointManager.Config(folder=folder, interval=1, keep_latest_k=2, **settings)
    return CheckpointManager(config, model_parts=[model], sd_adapter=None, **more)


def die_in_next_large_write() -> None:
    """The kernel kills this process when a file reaches 1 MiB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


def save_twice(label: str, folder: str) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    manager = open_manager(label, folder, torch.nn.Linear(1024, 1024), {})
    manager.save(1)
    die_in_next_large_write()
    manager.save(1)


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    with tempfile.TemporaryDirectory() as folder:
        job = multiprocessing.get_context("fork").Process(target=save_twice, args=[label, folder])
        job.start()
        job.join(60)
        job.kill()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        manager = open_manager(label, folder, torch.nn.Linear(1024, 1024), {})
        error = None
        try:
            manager.load()
        except (Exception, dcp.CheckpointException) as failure:
            error = failure
        manager.close()
    assert error is None, (
        f"FAULT: step 1 had been saved, and the resume raised {type(error).__name__}"
    )
