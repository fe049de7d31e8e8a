"""A small FSDP2 training run, with dropout and shuffled data, that resumes wherever it was stopped.

    torchrun --standalone --nproc-per-node 2 train.py checkpoints

The last line of its output is a digest of the model, the optimizer and the running loss.
On SIGTERM to any rank, it saves and stops.
"""

import argparse
import functools
import hashlib
import os
import signal
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from reference_impl import CheckpointManager, Config

WIDTH = 64
BATCH = 32
EXAMPLES = 448


class Batches:
    """This rank's share of the examples, in a new order for each epoch."""

    def __init__(self) -> None:
        everything = torch.randn(EXAMPLES, WIDTH, generator=torch.Generator().manual_seed(1))
        self.examples = everything[dist.get_rank() :: dist.get_world_size()]
        self.generator = torch.Generator().manual_seed(100 + dist.get_rank())
        self.left: list[int] = []

    def draw(self) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.left:
            self.left = torch.randperm(len(self.examples), generator=self.generator).tolist()
        inputs, self.left = self.examples[self.left[:BATCH]], self.left[BATCH:]
        return inputs, inputs.roll(1, dims=1).sin()

    def state_dict(self) -> dict[str, Any]:
        return {"random": self.generator.get_state(), "left": self.left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.set_state(state["random"])
        self.left = state["left"]


def backend(name: str) -> dict[str, Any]:
    if name == "reference":
        return {}
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    region = os.environ.get("AWS_REGION", "us-east-1")
    return {
        "storage_writer": functools.partial(S3StorageWriter, region),
        "storage_reader": functools.partial(S3StorageReader, region),
    }


def digest(model: nn.Module, optimizer: torch.optim.Optimizer, loss: float) -> str:
    total = hashlib.sha256(loss.hex().encode())
    for parameter in model.parameters():
        moments = optimizer.state[parameter]
        for tensor in parameter, *(moments[name] for name in sorted(moments)):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            total.update(whole.detach().numpy().tobytes())
    return total.hexdigest()


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, WIDTH))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in model[0], model[-1], model:
        fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + dist.get_rank())  # each rank drops other units
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    batches, progress = Batches(), {"step": 0, "loss": 0.0}
    states = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "batches": batches,
        "dropout": torch.default_generator,
        "progress": progress,
    }
    config = Config(
        folder=options.folder,
        interval=3,
        keep_latest_k=2,
        save_on_signals=[signal.SIGTERM],
        engine=options.engine,
        async_mode=options.async_mode,
    )
    with CheckpointManager(config, states, **backend(options.backend)) as manager:
        resumed = manager.load()
        report(f"resumed {resumed.step}" if resumed else "fresh start")
        for step in range(int(progress["step"]) + 1, options.steps + 1):
            inputs, targets = batches.draw()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.update(step=step, loss=0.9 * progress["loss"] + 0.1 * loss.item())
            report(f"step {step} loss {loss.item():.4f}")
            manager.save(step, last_step=step == options.steps)
            if manager.preempted:
                report(f"stopped {step}")
                return
    report(f"digest {digest(model, optimizer, progress['loss'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="a folder, or s3://bucket/prefix")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--engine", choices=["dcp", "native"], default="dcp")
    parser.add_argument("--backend", choices=["reference", "s3torchconnector"], default="reference")
    parser.add_argument("--async-mode", choices=["disabled", "thread", "process"], default="thread")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    train(options)
    dist.barrier()
    # torch 2.6 can deadlock in destroy_process_group() after DTensor's collectives on gloo.
    os._exit(0)


if __name__ == "__main__":
    main()
