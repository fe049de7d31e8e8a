"""An error while the folder is looked at is taken for "no checkpoint", and the job starts afresh
with only a warning.
"""

import os
import sys
import tempfile

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

TARGETS = ["lightning"]
CHECKS = ["manager.failed-resume-loses-nothing"]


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
    with tempfile.TemporaryDirectory() as parent:
        fit(folder := f"{parent}/run", 2)
        user = os.geteuid()
        os.chmod(parent, 0)
        os.seteuid(user or 65534)  # root may read anything
        try:
            step = fit(folder, 0, "last").global_step
        except PermissionError:
            sys.exit()  # an error is the right answer
        finally:
            os.seteuid(user)
            os.chmod(parent, 0o700)
    assert step == 2, f"FAULT: step 2 was saved, and the resume gave step {step}"
