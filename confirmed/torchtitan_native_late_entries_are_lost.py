"""State entries that appear only at first use are saved, and silently not resumed."""

import contextlib
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

TARGETS = ["torchtitan-native 0.4"]
CHECKS = ["manager.resumes-real-training", "manager.any-state-resumes"]


class Progress:
    def __init__(self, **entries: Any) -> None:
        self.entries = entries

    def state_dict(self) -> dict[str, Any]:
        return dict(self.entries)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.entries = dict(state)


def open_manager(folder: str, progress: Progress) -> Any:
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
    manager = TorchCheckpointingManager(
        TorchCheckpointingManager.Config(folder=folder, interval=1),
        model_parts=[model],
        optimizers=optimizer,
        lr_schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 1),
        ema=None,
        extra_states={"progress": progress},
        sd_adapter=None,
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    )
    return contextlib.closing(manager)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    saved, fresh = Progress(step=1, losses={1: torch.tensor(0.5)}), Progress(step=0, losses={})
    with tempfile.TemporaryDirectory() as folder:
        with open_manager(folder, saved) as manager:
            manager.save(1)
        with open_manager(folder, fresh) as manager:
            manager.load()
    assert fresh.entries["step"] == 1, "nothing was resumed"
    assert fresh.entries == saved.entries, f"FAULT: {saved.entries} resumed as {fresh.entries}"
