"""A file for each item under a random name, and a manifest that comes from NamedTemporaryFile.

Its staging ends only in `synchronize_staging`, which the training loop has to call.
"""

import os
import tempfile
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from torch.distributed.checkpoint.staging import AsyncStager

from conformance import Backend

from . import common
from .pooled import snapshot


class FilesWriter(common.Writer):
    def name(self):
        return uuid.uuid4().hex

    def put(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def store(self, shard, payloads):
        for data in payloads:
            self.put(Path(self.path, name := self.name()), data)
            yield name, data

    def publish(self, manifest):
        self.put(draft := Path(self.path, f"{uuid.uuid4().hex}.draft"), manifest)
        os.replace(draft, Path(self.path, "manifest"))


class FilesReader(common.Reader):
    def manifest(self, rank):
        return Path(self.path, "manifest").read_bytes()

    def fetch(self, blob):
        return Path(self.path, blob.address).read_bytes()


class Lazy(Mapping):
    """A state that waits for its staging when it is first looked at."""

    def __init__(self, staged):
        self.staged = staged

    def __getitem__(self, key):
        return self.staged.result()[key]

    def __iter__(self):
        return iter(self.staged.result())

    def __len__(self):
        return len(self.staged.result())

    def __reduce__(self):
        return dict, (self.staged.result(),)


_staging = {}


class DraftsWriter(FilesWriter, AsyncStager):
    _synchronize_after_execute = False

    def stage(self, state_dict):
        """The copy is made only when it is waited for, which is the latest that torch allows."""
        staged = Future()
        _staging[id(self)] = lambda: staged.set_result(snapshot(state_dict))
        return Lazy(staged)

    def synchronize_staging(self):
        _staging.pop(id(self))()

    def publish(self, manifest):
        os.makedirs(self.path, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self.path, prefix=".draft-", delete=False) as draft:
            draft.write(manifest)
        os.replace(draft.name, Path(self.path, "manifest"))


backend = Backend(name="drafts", writer=DraftsWriter, reader=FilesReader)
