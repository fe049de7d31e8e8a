"""A model with a wrapper subclass of `Tensor`, such as a quantized weight, is saved. The resume
raises, since Lightning passes a function as `map_location`.
"""

import tempfile

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.testing._internal.two_tensor import TwoTensor

TARGETS = ["lightning"]
CHECKS = ["manager.any-state-resumes"]


def fit(folder: str, steps: int, resume: str | None = None) -> None:
    model = BoringModel()
    model.register_buffer("pair", TwoTensor(torch.ones(2), torch.ones(2)))
    saves = ModelCheckpoint(folder, save_last=True, every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], **quiet)
    trainer.fit(model, ckpt_path=resume)


if __name__ == "__main__":
    torch.serialization.add_safe_globals([TwoTensor])
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, 1)
        assert isinstance(torch.load(f"{folder}/last.ckpt")["state_dict"]["pair"], TwoTensor)
        error = None
        try:
            fit(folder, 2, "last")
        except RuntimeError as failure:
            error = failure
    assert error is None, f"FAULT: torch.load reads the step, and the resume raised {error!r}"
