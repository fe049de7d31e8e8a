"""A `PermissionError` in a save is swallowed. The save returns, and nothing is stored."""

import os
import sys
import tempfile

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

TARGETS = ["lightning"]
CHECKS = ["manager.failed-save-is-reported"]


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
    # In /tmp, which any user can reach.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        tempfile.TemporaryDirectory(dir="/tmp") as tempfile.tempdir,
    ):
        trainer, user = fit(folder, 1), os.geteuid()
        os.chmod(tempfile.tempdir, 0o1777)  # the save is staged there
        os.chmod(folder, 0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            trainer.save_checkpoint(f"{folder}/new.ckpt")
        except PermissionError:
            sys.exit()  # an error is the right answer
        finally:
            os.seteuid(user)
            os.chmod(folder, 0o700)
        stored = os.listdir(folder)
    assert "new.ckpt" in stored, f"FAULT: the save of new.ckpt returned, and there is only {stored}"
