"""Managers that fail only in long runs, in later jobs, with other states or for other users."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.planted.managers import Plain, breaks


@breaks("thresholds", "unloadable", "as its save number 75")
class CompactsAwayItsNewestStep(Plain):
    EVERY, saves = 75, 0

    def prune(self):
        super().prune()
        self.saves += 1
        if self.saves % self.EVERY == 0:
            for file in self.latest().glob("*.pt"):
                file.unlink()


@breaks("time-passes", "wrong-data", "loaded nothing")
class ExpiresStepsByAge(Plain):
    def is_complete(self, folder):
        done = folder / "done"
        return done.exists() and time.time() - done.stat().st_mtime < 10 * 86400


@breaks("earlier-jobs-steps-are-deleted", "other", "steps of earlier jobs are never deleted")
class RemembersOnlyItsOwnSteps(Plain):
    def __init__(self, at, states, keep):
        super().__init__(at, states, keep)
        self.saved = []

    def commit(self, folder):
        super().commit(folder)
        self.saved.append(folder)

    def prune(self):
        while len(self.saved) > self.keep:
            self.delete(self.saved.pop(0))


@breaks("any-state-resumes", "wrong-data", "keys of shrinking")
class MergesIntoItsLastSnapshot(Plain):
    """It keeps its buffers from save to save, and never drops one."""

    snapshot = None

    def capture(self):
        self.snapshot = merged(self.snapshot, super().capture())
        return self.snapshot


def merged(old, new):
    if type(old) is type(new) is dict:
        return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}
    return new


@breaks("any-state-resumes", "unloadable", "does not support aten.empty_like")
class LoadsThroughScratchTensors(Plain):
    def read(self, folder):
        for key, part in self.states.items():
            state = torch.load(folder / f"{key}.pt", weights_only=False)
            if isinstance(part, torch.nn.Module):
                live = part.state_dict()
                state = {name: torch.empty_like(live[name]).copy_(t) for name, t in state.items()}
            part.load_state_dict(state)


@breaks("any-state-resumes", "wrong-data", "model.*differs first")
class LoadsModelsLeniently(Plain):
    """No name of a compiled model matches one of the bare model."""

    def read(self, folder):
        for key, part in self.states.items():
            lenient = {"strict": False} if isinstance(part, torch.nn.Module) else {}
            part.load_state_dict(torch.load(folder / f"{key}.pt"), **lenient)


@breaks("crash-among-overlapping-saves", "wrong-data", "slow storage.*loaded nothing")
class MakesRoomForPendingSaves(Plain):
    """A single save leaves a whole step. Each further one that is queued takes another."""

    def __init__(self, at, states, keep):
        super().__init__(at, states, keep)
        self.pool, self.queued = ThreadPoolExecutor(1), []

    def save(self, step):
        self.queued = [each for each in self.queued if not each.done() or each.exception()]
        for _, folder in self.complete()[: len(self.queued) and len(self.queued) + 1]:
            self.delete(folder)
        self.queued.append(self.pool.submit(self.store, step, self.capture()))

    def wait(self):
        while self.queued:
            self.queued.pop(0).result()


@breaks("others-can-read", "unloadable", r"could not open ckpt_\d/model.pt \(-rw-------\)")
class SavesThroughTemporaryFiles(Plain):
    def write(self, folder, state):
        folder.mkdir(parents=True, exist_ok=True)
        for key, value in state.items():
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                torch.save(value, file)
            os.replace(file.name, Path(folder, f"{key}.pt"))
