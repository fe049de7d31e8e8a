"""Only its owner can read `model.safetensors`, whatever the umask, so nobody else can resume."""

import os
import stat
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator

TARGETS = ["accelerate"]
CHECKS = ["manager.others-can-read"]

if __name__ == "__main__":
    os.umask(0o022)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(4, 4))
    with tempfile.TemporaryDirectory() as folder:
        accelerator.save_state(folder)
        closed = [f.name for f in Path(folder).iterdir() if not f.stat().st_mode & stat.S_IROTH]
    assert not closed, f"FAULT: under umask 022, others cannot read {closed}"
