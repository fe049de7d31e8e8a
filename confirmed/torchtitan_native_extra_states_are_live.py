"""Tensors in `extra_states` are not copied, so a checkpoint holds what they became after its save
had returned.
"""

import contextlib
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

TARGETS = ["torchtitan-native 0.4"]
CHECKS = [
    "manager.save-captures-the-moment",
    "manager.overlapping-saves-all-land",
    "manager.crash-among-overlapping-saves",
    "device.manager-saves",
]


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
    saved, fresh = Progress(tokens=torch.tensor(1)), Progress(tokens=torch.tensor(0))
    with tempfile.TemporaryDirectory() as folder:
        with open_manager(folder, saved) as manager:
            manager.save(1)
            manager.maybe_wait_for_staging()
            saved.entries["tokens"] += 1  # the background process takes seconds to start
        with open_manager(folder, fresh) as manager:
            manager.load()
    assert fresh.entries["tokens"] == 1, f"FAULT: 1 was saved, and {fresh.entries} was resumed"
