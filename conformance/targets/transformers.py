"""Hugging Face's Trainer. A save is a call of `train` that ends with a checkpoint.

The suite's states take the places of its model, optimizer and scheduler, and are not trained.
"""

import os
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from conformance.adapter import Location, Manager


class _Model(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.zeros((), requires_grad=True)}


def _idle(idle: Any, state: Any) -> Any:
    idle.state_dict, idle.load_state_dict = state.state_dict, state.load_state_dict
    return idle


class _Optimizer(torch.optim.SGD):
    """Accelerate moves an optimizer's state to the device by loading it again."""

    def __init__(self, state: Any) -> None:
        super().__init__([torch.nn.Parameter(torch.zeros(1))], lr=0)
        _idle(self, state)


class _Run(TrainerCallback):  # type: ignore[misc]
    def __init__(self, at: Location, states: dict[str, Any], keep: int) -> None:
        self.folder, self.step = at.uri, 0
        optimizer = _Optimizer(states["optimizer"])
        scheduler = _idle(torch.optim.lr_scheduler.ConstantLR(optimizer), states["train_state"])
        quiet = {"disable_tqdm": True, "logging_strategy": "no", "report_to": "none"}
        arguments = TrainingArguments(
            at.uri, save_total_limit=keep, max_steps=10**9, use_cpu=True, **quiet
        )
        self.trainer = Trainer(
            _Model(states["model"]),
            arguments,
            train_dataset=[{"x": 0.0}],
            optimizers=(optimizer, scheduler),
            callbacks=[self],
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save, control.should_training_stop = bool(self.step), True
        state.global_step = self.step or state.global_step

    def save(self, step: int) -> None:
        self.step = step
        self.trainer.train()

    def load(self, step: int | None) -> None:
        named = os.path.join(self.folder, f"checkpoint-{step}")
        if checkpoint := get_last_checkpoint(self.folder) if step is None else named:
            self.step = 0
            self.trainer.train(resume_from_checkpoint=checkpoint)


manager = Manager(
    name="transformers",
    open=_Run,
    wait=lambda run: None,
    close=lambda run: None,
    step_name="checkpoint-{}".format,
)
