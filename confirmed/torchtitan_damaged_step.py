"""A damaged newest step makes the resume raise."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchtitan.components.checkpointer as checkpointer

TARGETS = ["torchtitan 0.4", "torchtitan 0.3", "torchtitan-native 0.4"]
CHECKS = ["manager.damaged-step-falls-back"]


def open_manager(label: str, folder: str, model: torch.nn.Module) -> Any:
    kind, settings = checkpointer.CheckpointManager, {}
    more = {"ema": None, "extra_states": {}}
    if label == "torchtitan 0.3":
        settings, more = {"enable": True}, {"dataloader": None, "states": {}}
    elif label == "torchtitan-native 0.4":
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
        from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

        kind = TorchCheckpointingManager
        more["storage_config"] = LocalFileSystemStorageConfig(use_direct_io=False)
    optimizer = torch.optim.SGD(model.parameters())
    more |= {
        "optimizers": optimizer,
        "lr_schedulers": torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }
    config = kind.Config(folder=folder, interval=1, keep_latest_k=2, **settings)
    return kind(config, model_parts=[model], sd_adapter=None, **more)


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        manager = open_manager(label, folder, torch.nn.Linear(64, 64))
        manager.save(1)
        manager.save(2)
        manager.maybe_wait_for_saving()
        max(Path(folder, "step-2").iterdir(), key=lambda file: file.stat().st_size).unlink()
        error = None
        try:
            manager.load()
        except (Exception, dcp.CheckpointException) as failure:
            error = failure
        manager.close()
    assert error is None, f"FAULT: step 1 is whole, and the resume raised {type(error).__name__}"
