"""`repro async-cpu`: show whether this torch saves a CPU tensor as it was at the call."""

import argparse
import threading
import warnings
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from conformance import scratch
from conformance.errors import HarnessError
from conformance.run.torch_faults import KNOWN

_SECONDS = 60


class _Held(dcp.DefaultSavePlanner):
    def __init__(self) -> None:
        super().__init__()
        self.go = threading.Event()

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        if not self.go.wait(_SECONDS):
            raise HarnessError("async_save did not return while its write was held.")
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


class NonCopyingWriter(dcp.FileSystemWriter):
    """Stages as torch 2.6 does: `.to("cpu")` returns a CPU tensor itself, not a copy."""

    def stage(self, state_dict: Any) -> Any:
        return {key: tensor.to("cpu") for key, tensor in state_dict.items()}


def timeline(writer: type[dcp.FileSystemWriter] = dcp.FileSystemWriter) -> tuple[bool, str]:
    """Whether the checkpoint holds the later change, and the story."""
    weight, loaded, planner = torch.ones(3), torch.full((3,), -1.0), _Held()
    at_call = weight.tolist()
    with (
        scratch.temporary() as folder,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        future: Any = dcp.async_save({"w": weight}, storage_writer=writer(folder), planner=planner)
        weight.add_(1)
        planner.go.set()
        future.result(_SECONDS)
        dcp.load({"w": loaded}, storage_reader=dcp.FileSystemReader(folder))
    leaked = loaded.tolist() != at_call
    return leaked, (
        f"  1. async_save is called, and returns      w = {at_call}\n"
        f"  2. training goes on, the write is held    w = {weight.tolist()}\n"
        f"  3. the write ends, the checkpoint loads   w = {loaded.tolist()}"
        f"   <== {'WRONG: the later value' if leaked else 'right'}\n"
    )


def repro(_: argparse.Namespace) -> int:
    affected, story = timeline()
    print(f"torch {torch.__version__}, with its own FileSystemWriter:\n{story}")
    if affected:
        print(f"This torch is affected. {KNOWN[0].report}")
        print("Upgrade, or clone every CPU tensor before you pass it to async_save.")
        return 1
    print("EMULATION, not this torch's behaviour: a stager that does not copy CPU tensors.")
    print(timeline(NonCopyingWriter)[1])
    print(f"This torch is not affected. {KNOWN[0].report}")
    return 0
