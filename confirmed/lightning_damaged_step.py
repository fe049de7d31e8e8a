"""A damaged `last.ckpt` makes the resume raise, although whole checkpoints lie beside it."""

import os
import tempfile

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

TARGETS = ["lightning"]
CHECKS = ["manager.damaged-step-falls-back"]


def fit(folder: str, steps: int, resume: str | None = None) -> lightning.Trainer:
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
    trainer.fit(BoringModel(), ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, 2)
        os.truncate(f"{folder}/last.ckpt", 1000)
        error = None
        try:
            fit(folder, 3, "last")
        except Exception as failure:
            error = failure
    assert error is None, f"FAULT: step=2.ckpt is whole, and the resume raised {error!r}"
