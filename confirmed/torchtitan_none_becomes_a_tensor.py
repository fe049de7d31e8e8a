"""An entry that starts as None and later holds a tensor is saved, and the resume raises."""

import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.4", "torchtitan 0.3"]
CHECKS = ["manager.any-state-resumes"]


class Progress:
    def __init__(self, **entries: Any) -> None:
        self.entries = entries

    def state_dict(self) -> dict[str, Any]:
        return dict(self.entries)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.entries = dict(state)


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


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    saved, fresh = Progress(best_loss=torch.tensor(0.5)), Progress(best_loss=None)
    with tempfile.TemporaryDirectory() as folder:
        manager = open_manager(label, folder, torch.nn.Linear(4, 4), {"progress": saved})
        manager.save(1)
        manager.close()
        manager = open_manager(label, folder, torch.nn.Linear(4, 4), {"progress": fresh})
        error = None
        try:
            manager.load()
        except CheckpointException as failure:
            error = failure.failures[0][0]
        manager.close()
    assert error is None, f"FAULT: the step was saved, and the resume raised {error!r}"
