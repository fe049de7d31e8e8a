"""The folders in fixtures/marks-1, which release 3f17887 wrote. Never write them again.

It was run in that folder, with the release's reference_impl on the path.
"""

import os
from contextlib import suppress

import torch
import torch.distributed.checkpoint as dcp

from reference_impl import CheckpointManager, Config, LocalStorage

STOCK = {"storage_writer": dcp.FileSystemWriter, "storage_reader": dcp.FileSystemReader}


def states(step):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    for sign, parameter in zip((1, -1), model.parameters(), strict=True):
        parameter.data.fill_(step)
        parameter.grad = torch.full_like(parameter, sign * step) if step else None
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


class Failing(LocalStorage):
    def __init__(self, name):
        self.name = name

    def delete_folder(self, folder, first):
        if folder.endswith((f"/{self.name}", "/step-10")):
            raise OSError("interrupted")
        super().delete_folder(folder, first)


def job(engine, step, back_to=None, keep=0, failing=None, **plugs):
    config = Config(folder=engine, engine=engine, interval=1, keep_latest_k=keep)
    live = states(0)
    with suppress(OSError), CheckpointManager(config, live, storage=Failing(failing), **plugs) as m:
        m.load(back_to)
        live.update(states(step))
        m.save(step)


def write(engine):
    for step in 10, 20, 30, 40:
        job(engine, step)
    job(engine, 50, keep=4)  # 10 is marked as deleting
    job(engine, 45, back_to=40)  # 50 as abandoned
    job(engine, 45, failing="step-45", **(STOCK if engine == "dcp" else {}))  # 45 as moved
    replace, os.replace = os.replace, lambda *_: os._exit(0)  # and 60 as unfinished
    if os.fork() == 0:
        job(engine, 60)
    os.wait()
    os.replace = replace


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in "dcp", "native":
        write(name)
