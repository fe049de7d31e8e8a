"""Managers that fail as training uses them: in real states, bad resumes and folders with a past."""

import copy
import os
import uuid

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tests.planted.managers import PerRank, Plain, breaks


class Takes(Plain):
    """Sound: each save fills a folder of its own, and the marker, renamed into place, names it."""

    def store(self, step, state):
        self.write(take := self.folder(step) / uuid.uuid4().hex, state)
        (take / "draft").write_text(self.pointer(take))
        os.replace(take / "draft", self.folder(step) / "done")
        self.prune()

    def pointer(self, take):
        return take.name

    def read(self, folder):
        super().read(folder / (folder / "done").read_text())


@breaks("resumes-real-training", "wrong-data", "exp_avg|optimizer.* was left untouched")
class LoadsOnlyLiveKeys(Plain):
    def write(self, folder, state):
        dcp.save(state, checkpoint_id=folder)

    def read(self, folder):
        dcp.load(self.states, checkpoint_id=folder)


@breaks("resumes-real-training", "wrong-data", r"first use.*losses\[1\]")
class TurnsKeysIntoText(Plain):
    def capture(self):
        state = super().capture()
        for key, value in state["train_state"].items():
            if isinstance(value, dict):
                state["train_state"][key] = {str(name): entry for name, entry in value.items()}
        return state


@breaks("resumes-real-training", "wrong-data", "model.(average|doubled_scale)")
class TakesTheModelsStateOnce(Plain):
    def __init__(self, at, states, keep):
        super().__init__(at, states, keep)
        self.views = states["model"].state_dict()

    def capture(self):
        return super().capture() | {"model": copy.deepcopy(self.views)}


@breaks("shards-resume-or-are-refused", "wrong-data", "and 1 resumed.*exp_avg", distributed=True)
class StoresLocalShards(PerRank):
    def capture(self):
        return tree_map_only(DTensor, DTensor.to_local, super().capture())

    read = Plain.read


@breaks("each-rank-gets-its-own", "wrong-data", "own random state.*rank 1", distributed=True)
class LetsRankZeroSpeakForAll(Plain):
    def store(self, step, state):
        if dist.get_rank() == 0:
            super().store(step, state)


@breaks("failed-resume-loses-nothing", "wrong-data", "list.*got E.*A resume loaded nothing")
class TakesAnOutageForANewFolder(Plain):
    def entries(self):
        try:
            return super().entries()
        except OSError:
            return []


@breaks("failed-resume-loses-nothing", "unloadable", r"The job went on.*load\(30\) raised")
class DeletesWhatItCannotRead(Plain):
    def load(self, step):
        try:
            super().load(step)
        except OSError:
            if step is not None or not self.complete():
                raise
            self.delete(self.latest())
            self.load(None)


@breaks("damaged-step-is-never-partial", "wrong-data", "was deleted. A resume returned, but")
class SkipsMissingParts(Plain):
    def read(self, folder):
        if "done" not in (present := os.listdir(folder)):
            raise FileNotFoundError(folder)
        for key, part in self.states.items():
            if f"{key}.pt" in present:
                part.load_state_dict(torch.load(folder / f"{key}.pt"))


@breaks("damaged-step-is-never-partial", "wrong-data", "latest was cut.*A resume loaded nothing")
class TakesAnEmptyPointerForNone(Plain):
    def refuse_if_stored(self, step):
        if self.latest() == self.folder(step):
            super().refuse_if_stored(step)

    def commit(self, folder):
        super().commit(folder)
        (self.root / "draft").write_text(folder.name)
        os.replace(self.root / "draft", self.root / "latest")

    def delete(self, folder):
        if folder != self.latest():
            super().delete(folder)

    def latest(self):
        name = (self.root / "latest").exists() and (self.root / "latest").read_text()
        return self.root / name if name else None


@breaks("step-can-be-saved-again", "unloadable", "Saving again 30.*truncate.*A resume raised")
@breaks("survives-power-loss", "wrong-data", "never fsynced. A resume loaded step 30")
@breaks("two-jobs-lose-nothing", "wrong-data", r"was paused before open.*\(take 2\)")
class RewritesInPlace(Plain):
    def refuse_if_stored(self, step):
        pass


@breaks("file-times-do-not-matter", "unloadable", r"file times.*load\(10\) raised")
class DeletesByAge(Plain):
    def prune(self):
        folders = sorted((folder.stat().st_mtime, folder) for _, folder in self.complete())
        for _, folder in folders[: -self.keep]:
            self.delete(folder)


@breaks("copied-folder-resumes", "unloadable", "was moved. A resume raised FileNotFoundError")
class PointsByAbsolutePath(Takes):
    def pointer(self, take):
        return str(take)
