"""Hugging Face Accelerate, with automatic checkpoint naming."""

import os
from typing import Any

from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from conformance import Location, Manager


def open_accelerator(at: Location, states: dict[str, Any], keep: int) -> Any:
    project = ProjectConfiguration(at.uri, automatic_checkpoint_naming=True, total_limit=keep)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(states["model"])
    accelerator.register_for_checkpointing(states["optimizer"], states["train_state"])
    return accelerator


def save(accelerator: Any, step: int) -> None:
    accelerator.project_configuration.iteration = step
    accelerator.save_state()


def load(accelerator: Any, step: int | None) -> None:
    folder = os.path.join(accelerator.project_dir, "checkpoints")
    if step is not None:
        accelerator.load_state(os.path.join(folder, f"checkpoint_{step}"))
    elif os.path.isdir(folder):  # else this is the first job
        accelerator.load_state()


manager = Manager(
    name="accelerate",
    open=open_accelerator,
    save=save,
    load=load,
    wait=lambda accelerator: None,
    close=lambda accelerator: None,
    step_name="checkpoints/checkpoint_{}".format,
)
