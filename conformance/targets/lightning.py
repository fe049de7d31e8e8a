"""Lightning's Trainer with a ModelCheckpoint. A save is a call of `fit` for one idle step."""

import importlib
import os
from contextlib import suppress
from typing import Any

import lightning
import torch
import torch._dynamo  # once here, and not for each worker's first optimizer
from lightning.pytorch.callbacks import ModelCheckpoint

from conformance.adapter import Location, Manager

# Lightning imports those that are installed at its first save, which would cost each job seconds.
for _client in ("adlfs", "gcsfs", "s3fs"):
    with suppress(ImportError):
        importlib.import_module(_client)


class _Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, states: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.number = states.pop("model"), 0
        self.others = states

    def training_step(self, batch: Any) -> torch.Tensor:
        self.log("number", float(self.number))
        return torch.zeros((), requires_grad=True)

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader([0.0])  # type: ignore[arg-type]

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["others"] = {name: each.state_dict() for name, each in self.others.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, each in self.others.items():
            each.load_state_dict(checkpoint["others"][name])


class _Run:
    def __init__(self, at: Location, states: dict[str, Any], keep: int) -> None:
        self.folder, self.module = at.uri, _Module(states)
        newest = ModelCheckpoint(
            at.uri,
            "{number:.0f}",
            monitor="number",
            mode="max",
            save_top_k=keep,
            save_last=True,
            every_n_train_steps=1,
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        self.trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=-1, callbacks=[newest], **quiet
        )

    def save(self, step: int) -> None:
        self.module.number = step
        self.trainer.fit_loop.epoch_loop.max_steps = self.trainer.global_step + 1
        self.trainer.fit(self.module)

    def load(self, step: int | None) -> None:
        named = "last" if step is None else os.path.join(self.folder, f"number={step}.ckpt")
        self.trainer.fit_loop.epoch_loop.max_steps = 0
        self.trainer.fit(self.module, ckpt_path=named)


manager = Manager(
    name="lightning",
    open=_Run,
    wait=lambda run: None,
    close=lambda run: None,
    step_name="number={}.ckpt".format,
)
