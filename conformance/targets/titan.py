"""torchtitan's DCP CheckpointManager, 0.3 and 0.4."""

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torchtitan.components.checkpointer import CheckpointManager

from conformance.adapter import Location, Manager


class _Nothing:
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore."""


class _Optimizers:
    """What torchtitan's trainer hands over: an optimizer's state by name, made before any load."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._both = model, optimizer
        self._options = StateDictOptions(flatten_optimizer_state_dict=True)

    def state_dict(self) -> Any:
        return get_optimizer_state_dict(*self._both, options=self._options)

    def load_state_dict(self, state: Any) -> None:
        set_optimizer_state_dict(*self._both, state, options=self._options)


def _open(
    manager: Any,
    settings: dict[str, Any],
    arguments: dict[str, Any],
    at: Location,
    states: dict[str, Any],
    keep: int,
) -> Any:
    if not dist.is_initialized():  # retention asks for the rank
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    progress, optimizer = states["train_state"], states["optimizer"]
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer = _Optimizers(states["model"], optimizer)
    if any(field.name == "enable" for field in dataclasses.fields(manager.Config)):  # 0.3
        settings = {**settings, "enable": True}
        arguments = {**arguments, "dataloader": progress, "states": {}}
    else:
        arguments = {**arguments, "ema": None, "extra_states": {"train_state": progress}}
    return manager(
        manager.Config(folder=at.uri, interval=1, keep_latest_k=keep, **settings),
        model_parts=[states["model"]],
        optimizers=optimizer,
        lr_schedulers=_Nothing(),
        sd_adapter=None,
        **arguments,
    )


def _save(manager: Any, step: int) -> None:
    manager.save(step)
    manager.maybe_wait_for_staging()  # as the trainer does before its next optimizer step


def adapter(name: str, manager: Any, **arguments: Any) -> Manager:
    return Manager(
        name=name,
        open=functools.partial(_open, manager, {}, arguments),
        save=_save,
        wait=lambda manager: manager.maybe_wait_for_saving(),
        load=lambda manager, step: manager.load(-1 if step is None else step),
        export=lambda manager, step: manager.save(step, last_step=True),
        step_name="step-{}".format,
    )


manager = dataclasses.replace(
    adapter("torchtitan", CheckpointManager),
    open_async=functools.partial(_open, CheckpointManager, {"async_mode": "async"}, {}),
    distributed=True,
)
