"""Values that differ by rank under one key are taken for replicas, so all ranks silently resume
with one rank's.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager

TARGETS = ["torchtitan 0.4", "torchtitan 0.3"]
CHECKS = ["manager.each-rank-gets-its-own"]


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


def on_two_ranks(work: Callable[[int, str], None], folder: str) -> list[int | None]:
    def main(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
        work(rank, folder)

    with tempfile.TemporaryDirectory() as store:
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in (0, 1)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(60)
            each.kill()
    return [each.exitcode for each in ranks]


def save_and_load(rank: int, folder: str) -> None:
    position = torch.tensor(rank)
    manager = open_manager(label, folder, torch.nn.Linear(4, 4), {"position": position})
    manager.save(1)
    manager.load()
    manager.close()
    sys.exit(10 + position.item())


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    with tempfile.TemporaryDirectory() as folder:
        codes = on_two_ranks(save_and_load, folder)
    assert set(codes) <= {10, 11}, "a rank failed"
    assert codes == [10, 11], f"FAULT: ranks 0 and 1 loaded the data of {[c - 10 for c in codes]}"
