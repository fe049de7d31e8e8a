"""Three correct checkpoint managers for local disk. The newest step is the highest."""

import io
import os
import pickle
import re
import shutil
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from conformance import Manager


def sync(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_state(path, state):
    # Via memory, so that an I/O error is never raised inside torch's C++ zip writer.
    buffer = io.BytesIO()
    torch.save(state, buffer)
    path.write_bytes(buffer.getbuffer())
    sync(path)


def read_state(path):
    return torch.load(io.BytesIO(path.read_bytes()), weights_only=False)


class Base:
    """Subclasses give write(step, state), steps() -> {step: path} and read(path)."""

    def __init__(self, at, states, keep):
        self.root, self.states, self.keep = Path(at).absolute(), states, keep
        self.failure = None

    def matching(self, pattern):
        # Not glob() or exists(): they can make an I/O error look like an empty folder.
        try:
            names = os.listdir(self.root)
        except FileNotFoundError:
            return []
        return [match for name in names if (match := re.fullmatch(pattern, name))]

    def state(self):
        return {name: holder.state_dict() for name, holder in self.states.items()}

    def attempt(self, step, state):
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            sync(self.root.parent)
            self.write(step, state)
        except (Exception, dcp.CheckpointException) as error:
            self.failure = self.failure or (step, error)

    def drain(self):
        """Block until no save is in flight."""

    def save(self, step):
        self.attempt(step, self.state())

    def wait(self):
        self.drain()
        if self.failure:
            (step, error), self.failure = self.failure, None
            raise RuntimeError(f"saving step {step} failed") from error

    def load(self, step=None):
        self.drain()
        steps = self.steps()
        if step is None:
            if not steps:
                return None
            step = max(steps)
        if step not in steps:
            raise FileNotFoundError(f"no step {step} in {self.root}")
        # Errors propagate: falling back to an older step would silently lose progress.
        state = self.read(steps[step])
        for name, holder in self.states.items():
            holder.load_state_dict(state[name])
        return step

    def close(self):
        self.wait()


class FileManager(Base):
    """One file a step, committed by a rename; the folder's listing is the only index."""

    read = staticmethod(read_state)

    def steps(self):
        return {int(m[1]): self.root / m[0] for m in self.matching(r"step-([1-9][0-9]*)\.whole")}

    def write(self, step, state):
        temporary = self.root / ".next-step.partial"
        write_state(temporary, state)
        temporary.replace(self.root / f"step-{step}.whole")
        sync(self.root)
        for _, path in sorted(self.steps().items())[: -self.keep]:
            path.unlink()


class TensorPickler(pickle.Pickler):
    """Sets copies of plain tensors aside, so that DCP never reshapes the containers."""

    def __init__(self, file):
        super().__init__(file)
        self.tensors = {}

    def persistent_id(self, obj):
        if type(obj) is not torch.Tensor or obj.layout != torch.strided:
            return None
        if obj.requires_grad or obj.is_quantized:
            return None
        key = str(len(self.tensors))
        self.tensors[key] = obj.to("cpu", copy=True)
        return key


class DcpManager(Base):
    """dcp.save on a background thread. Saving a step again adds a generation of its folder."""

    def __init__(self, at, states, keep):
        super().__init__(at, states, keep)
        self.pool, self.pending = ThreadPoolExecutor(1), None

    def save(self, step):
        self.drain()
        pickler = TensorPickler(skeleton := io.BytesIO())
        pickler.dump(self.state())
        outline = torch.frombuffer(bytearray(skeleton.getvalue()), dtype=torch.uint8)
        self.pending = self.pool.submit(self.attempt, step, {**pickler.tensors, "outline": outline})

    def drain(self):
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def close(self):
        self.pool.shutdown()
        self.wait()

    def folders(self):
        matches = self.matching(r"step-([1-9][0-9]*)\.gen-([0-9]+)")
        return sorted((int(m[1]), int(m[2]), self.root / m[0]) for m in matches)

    def steps(self):
        return {step: path for step, _, path in self.folders()}

    def write(self, step, state):
        scratch = self.root / ".dcp-scratch"
        if self.matching(re.escape(scratch.name)):
            shutil.rmtree(scratch)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(scratch), no_dist=True)
        # DCP syncs its metadata before flushing it, and does not sync the folder.
        sync(scratch / ".metadata")
        sync(scratch)
        generation = 1 + max((number for _, number, _ in self.folders()), default=0)
        scratch.rename(self.root / f"step-{step}.gen-{generation}")
        sync(self.root)
        folders = self.folders()
        kept = list({number: path for number, _, path in folders}.values())[-self.keep :]
        for _, _, path in folders:
            if path not in kept:
                # Renamed first, so that a half-deleted folder never looks like a step.
                path.rename(scratch)
                sync(self.root)
                shutil.rmtree(scratch)

    def read(self, path):
        reader = dcp.FileSystemReader(path)
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
        }
        try:
            dcp.load(tensors, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            # It is a BaseException, which callers' handlers would miss.
            raise RuntimeError(f"cannot read {path}") from error
        unpickler = pickle.Unpickler(io.BytesIO(tensors["outline"].numpy().tobytes()))
        unpickler.persistent_load = tensors.__getitem__
        return unpickler.load()


class SqliteManager(Base):
    """Randomly named payloads; one SQLite transaction adds a step and retires the old ones."""

    INDEX = "checkpoint-index.sqlite"
    read = staticmethod(read_state)

    def connect(self):
        return closing(sqlite3.connect(self.root / self.INDEX))

    def steps(self):
        if not self.matching(re.escape(self.INDEX)):
            return {}
        with self.connect() as db:
            # A crash in the first save can leave a database with no table.
            if not db.execute("SELECT name FROM sqlite_master").fetchall():
                return {}
            return {step: self.root / name for step, name in db.execute("SELECT * FROM steps")}

    def write(self, step, state):
        name = f"{uuid.uuid4().hex}.payload"
        write_state(self.root / name, state)
        sync(self.root)
        with self.connect() as db, db:
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute("CREATE TABLE IF NOT EXISTS steps (step INTEGER PRIMARY KEY, name TEXT)")
            db.execute("REPLACE INTO steps VALUES (?, ?)", (step, name))
            newest = "SELECT step FROM steps ORDER BY step DESC LIMIT ?"
            db.execute(f"DELETE FROM steps WHERE step NOT IN ({newest})", (self.keep,))
            live = {row[0] for row in db.execute("SELECT name FROM steps")}
        for match in self.matching(r"[0-9a-f]{32}\.payload"):
            if match[0] not in live:
                (self.root / match[0]).unlink()


correct_file_per_step = Manager(name="file_per_step", open=FileManager)
correct_dcp_thread = Manager(name="dcp_thread", open=DcpManager)
correct_sqlite_index = Manager(name="sqlite_index", open=SqliteManager)
