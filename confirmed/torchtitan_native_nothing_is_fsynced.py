"""Nothing is fsynced, so a power loss can drop a step that was acknowledged."""

import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

TARGETS = ["torchtitan-native 0.4"]
CHECKS = ["manager.survives-power-loss"]


def spy(descriptor: int, fsync: Any = os.fsync) -> None:
    with open(os.environ["FSYNC_LOG"], "a") as log:
        print(os.readlink(f"/proc/self/fd/{descriptor}"), file=log)
    fsync(descriptor)


os.fsync = os.fdatasync = spy  # also in the background process, which imports this file

if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4)).parameters())
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("r") as log:
        os.environ["FSYNC_LOG"] = log.name
        manager = TorchCheckpointingManager(
            TorchCheckpointingManager.Config(folder=folder, interval=1),
            model_parts=[model],
            optimizers=optimizer,
            lr_schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 1),
            ema=None,
            extra_states={},
            sd_adapter=None,
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
        )
        manager.save(1)
        manager.close()
        synced = log.read().splitlines()
    assert os.path.realpath(folder) in synced, f"FAULT: it fsynced only {synced}"
