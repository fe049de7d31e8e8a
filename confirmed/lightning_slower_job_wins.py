"""With two jobs on one folder, the slower one replaces `last.ckpt`, and the resume goes back to its
older step.
"""

import tempfile
from typing import Any

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

TARGETS = ["lightning"]
CHECKS = ["manager.two-jobs-lose-nothing"]


class Overtaken(BoringModel):
    """While it is being saved, another job resumes and trains to step 5."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        fit(BoringModel(), self.trainer.checkpoint_callback.dirpath, 5)


def fit(model: BoringModel, folder: str, steps: int) -> lightning.Trainer:
    saves = ModelCheckpoint(
        folder,
        "{step}",
        monitor="step",
        mode="max",
        save_top_k=2,
        save_last=True,
        every_n_train_steps=1,
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], **quiet)
    trainer.fit(model, ckpt_path="last")
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fit(BoringModel(), folder, 1)
        fit(Overtaken(), folder, 2)
        step = fit(BoringModel(), folder, 0).global_step
    assert step == 5, f"FAULT: step 5 was saved, and the resume gave step {step}"
