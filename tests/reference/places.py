"""Checkpoint folders that tests inspect and damage with no help from the manager."""

import dataclasses
from pathlib import Path
from typing import Any

import pytest
import torch

from reference_impl import CheckpointManager, Config

LOCAL_AND_S3 = [
    "dcp-local",
    "dcp-s3",
    "native-local",
    pytest.param("native-s3", marks=pytest.mark.slow),
]
everywhere = pytest.mark.parametrize("place", [*LOCAL_AND_S3, "dcp-memory"], indirect=True)


class FsspecFiles:
    def __init__(self, fs, root):
        self.fs, self.root = fs, root

    def names(self):
        return sorted(path[len(self.root) + 1 :] for path in self.fs.find(self.root))

    def read(self, name):
        return self.fs.cat_file(f"{self.root}/{name}")

    def write(self, name, data):
        self.fs.makedirs(f"{self.root}/{name}".rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(f"{self.root}/{name}", data)

    def delete(self, name):
        self.fs.rm_file(f"{self.root}/{name}")


class S3Files:
    def __init__(self, s3, bucket, root):
        self.s3, self.bucket, self.root = s3, bucket, root

    def names(self):
        found = self.s3.list_objects_v2(Bucket=self.bucket, Prefix=f"{self.root}/")
        keys = (entry["Key"][len(self.root) + 1 :] for entry in found.get("Contents", ()))
        return sorted(filter(None, keys))

    def read(self, name):
        return self.s3.get_object(Bucket=self.bucket, Key=f"{self.root}/{name}")["Body"].read()

    def write(self, name, data):
        self.s3.put_object(Bucket=self.bucket, Key=f"{self.root}/{name}", Body=data)

    def delete(self, name):
        self.s3.delete_object(Bucket=self.bucket, Key=f"{self.root}/{name}")


@dataclasses.dataclass
class Place:
    engine: str
    folder: str
    files: Any

    @property
    def marker(self):
        return {"dcp": ".metadata", "native": "metadata.pkl"}[self.engine]

    def __reduce__(self):
        return Place, (self.engine, self.folder, None)

    def open(self, states, cls=CheckpointManager, **options):
        plugs = ("storage", "storage_writer", "storage_reader")
        given = {name: options.pop(name) for name in plugs if name in options}
        settings = {"folder": self.folder, "engine": self.engine, "interval": 1, **options}
        return cls(Config(**settings), states, **given)

    def save(self, *steps, **options):
        states = states_at(0)
        with self.open(states, **options) as manager:
            for step in steps:
                advance(states, step)
                assert manager.save(step)

    def resume(self, step=None, **options):
        """Load into fresh objects, and check that they then hold the step that was named."""
        states = states_at(-1)
        with self.open(states, **options) as manager:
            resumed = manager.load(step)
        assert stamps(states) == {resumed.step if resumed else -1}
        return resumed

    def entries(self):
        return {name.partition("/")[0] for name in self.files.names()}

    def has(self, step):
        return f"step-{step}/{self.marker}" in self.files.names()

    def data_file(self, step):
        """The file that holds the model."""
        names = [name for name in self.files.names() if name.startswith(f"step-{step}/")]
        return next(name for name in names if name.endswith((".distcp", "model_0.pt")))

    def flip(self, name):
        data = bytearray(self.files.read(name))
        data[len(data) // 2] ^= 1
        self.files.write(name, bytes(data))


def local_place(engine, folder):
    import fsspec

    return Place(engine, str(folder), FsspecFiles(fsspec.filesystem("file"), str(Path(folder))))


def states_at(step):
    states = {"model": torch.nn.Linear(3, 2), "progress": {}}
    advance(states, step)
    return states


def advance(states, step):
    """Stamp `step` into every part of the states, in place."""
    for parameter in states["model"].parameters():
        parameter.data.fill_(step)
    states["progress"]["step"] = step


def stamps(states):
    weights = torch.cat([p.flatten() for p in states["model"].parameters()]).tolist()
    return {*weights, states["progress"]["step"]}


class Holder:
    """The simplest object with state_dict() and load_state_dict()."""

    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return dict(self.values)

    def load_state_dict(self, values):
        self.values = dict(values)


def round_trip(place, saved, live, **options):
    with place.open(saved, **options) as manager:
        manager.save(1)
    return load(place, live, **options)


def load(place, states, **options):
    with place.open(states, **{**options, "async_mode": "disabled"}) as manager:
        return manager.load()


def named(*steps):
    return {f"step-{step}" for step in steps}
