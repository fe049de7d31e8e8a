"""Saves and loads with torch.distributed.checkpoint, through any writer and reader."""

import functools
import json
import os
import pickle
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import StorageReader, StorageWriter

from reference_impl import compat, layout, stores
from reference_impl.layout import CorruptCheckpointError
from reference_impl.located import Located
from reference_impl.manager import evidence, export
from reference_impl.manager.engine import Entry, Opened, Targets, Write
from reference_impl.manager.failures import describe, plain_errors
from reference_impl.manager.planners import ValuePlanner, WatchedWriter
from reference_impl.manager.ranks import Ranks
from reference_impl.manager.trees import Index
from reference_impl.reader import ReferenceReader
from reference_impl.stores import LocalStorage, Opener, Storage
from reference_impl.stores.base import Store
from reference_impl.stores.local import sync_tree
from reference_impl.writer import ReferenceWriter

WriterSource = StorageWriter | Callable[[str], StorageWriter]
ReaderSource = StorageReader | Callable[[str], StorageReader]
_End = TypeVar("_End", StorageWriter, StorageReader)
# What torch.load raises for bad bytes. Only after these is it worth reading every byte.
_DECODING = (RuntimeError, ValueError, EOFError, IndexError, KeyError, pickle.UnpicklingError)


@dataclass(frozen=True)
class DcpEngine:
    writer: WriterSource
    reader: ReaderSource
    storage: Storage
    has_own_writer: bool = False
    has_own_reader: bool = False
    overwrites_atomically: bool = False

    @property
    def write(self) -> Write:
        return functools.partial(_write, self.writer)

    def probe(self, location: str) -> bool:
        return bool(self._metadata(location).state_dict_metadata)

    def open(self, location: str, keys: Collection[str], ranks: Ranks) -> Opened:
        entries = ranks.first(lambda: _entries(self._metadata(location)))
        is_on_disk = self.has_own_reader and "://" not in location
        return Opened(entries, functools.partial(self._read, location, ranks), is_on_disk)

    def is_data(self, name: str) -> bool:
        return name.endswith((".distcp", ".metadata.tmp"))

    def confirm(self, location: str, doubt: str | None, ranks: Ranks) -> None:
        def inspect() -> str | None:
            return doubt or evidence.Files(self.storage, location).missing_data(
                self._metadata(location)
            )

        def require_shared() -> None:
            try:
                self.probe(location)
            except FileNotFoundError as error:
                message = f"rank {ranks.rank} finds no {location}. All ranks need the same folder."
                raise CorruptCheckpointError(message) from error

        if self.has_own_writer:  # which has looked for each rank's file before its commit
            return
        if ranks.size > 1:
            ranks.each(require_shared)
        if suspicion := ranks.first(inspect):
            # It may be only that the backend has ways of its own. Reading it back settles that.
            try:
                opened = self.open(location, (), ranks)
                opened.read(_everything(opened.entries) if ranks.rank == 0 else {}, opened.entries)
            except Exception as error:
                message = f"{location} is not whole: {suspicion} ({describe(error)})"
                raise CorruptCheckpointError(message) from error
        if isinstance(self.storage, LocalStorage):
            ranks.first(lambda: sync_tree(location))

    def damage(self, location: str, error: Exception) -> str | None:
        files = evidence.Files(self.storage, location)
        try:
            metadata = self._metadata(location)
        except CorruptCheckpointError as corrupt:
            return str(corrupt)
        except Exception as again:
            return files.torn_metadata(again)
        missing = files.missing_data(metadata)
        return missing or (files.bad_record(metadata) if type(error) in _DECODING else None)

    def tidy(self, location: str) -> None:
        if self.overwrites_atomically:
            store = Opener.like(self.storage).store(location)
            used = {e.relative_path for e in self._metadata(location).storage_data.values()}
            store.delete(n for n in store.names() if layout.owner(n) is not None and n not in used)

    def _metadata(self, location: str) -> dcp.Metadata:
        return _reader_at(self.reader, location).read_metadata()

    def _read(
        self, location: str, ranks: Ranks, targets: Targets, only_verify: Collection[str] = ()
    ) -> dict[str, Any]:
        reader = ranks.each(lambda: _reader_at(self.reader, location))
        planner = ValuePlanner(only_verify, "meta" if self.has_own_reader else "cpu")
        try:
            with plain_errors():
                dcp.load(
                    dict(targets), storage_reader=reader, planner=planner, process_group=ranks.group
                )
        except AssertionError as error:
            # Newer torch hides why metadata is unreadable. It was readable a moment ago.
            if "metadata is None" in str(error):
                raise OSError(f"{location} went out of reach: {error}") from error
            raise
        ranks.each(lambda: planner.require_all(location))
        return planner.values


def dcp_engine(
    folder: str, storage: Storage, writer: WriterSource | None, reader: ReaderSource | None
) -> DcpEngine:
    for name, end, kind in ("writer", writer, StorageWriter), ("reader", reader, StorageReader):
        if not (end is None or isinstance(end, kind) or callable(end)):
            raise ValueError(f"storage_{name}={end!r} must be a {kind.__name__} or a factory")
    allow_single_process()
    opener = Opener.like(storage)
    return DcpEngine(
        functools.partial(_Writer, opener) if writer is None else writer,
        functools.partial(_Reader, opener) if reader is None else reader,
        storage,
        has_own_writer=writer is None,
        has_own_reader=reader is None,
        overwrites_atomically=writer is None and opener.fsspec is None and stores.supports(folder),
    )


def hugging_face_engine() -> DcpEngine:
    """For loading only."""
    reader = functools.partial(_hugging_face_reader, compat.hugging_face_reader())
    return DcpEngine(ReferenceWriter, reader, LocalStorage())


def allow_single_process() -> None:
    """Working without a process group is intended here, and torch would warn of it."""
    warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")


def _hugging_face_reader(kind: Callable[[str], StorageReader], location: str) -> StorageReader:
    """torch's reader takes whichever files it finds, and ignores the index."""
    if (index := Path(location, export.INDEX)).exists():
        for name in set(json.loads(index.read_text())["weight_map"].values()):
            if not Path(location, name).exists():
                raise FileNotFoundError(f"{name} is missing, which {index.name} names")
    return kind(location)


def _write(source: WriterSource, location: str, state: dict[str, Any], ranks: Ranks) -> str | None:
    writer = ranks.each(lambda: _aim(source, StorageWriter, location))  # type: ignore[type-abstract]
    if isinstance(writer, ReferenceWriter):
        writer.looks_for_files, writer.spares_debris = True, "://" in location
    watched = WatchedWriter(writer)
    with plain_errors():
        dcp.save(state, storage_writer=cast(StorageWriter, watched), process_group=ranks.group)
    return watched.doubt


def _reader_at(source: ReaderSource, location: str) -> StorageReader:
    return _aim(source, StorageReader, location)  # type: ignore[type-abstract]


def _aim(source: _End | Callable[[str], _End], kind: type[_End], location: str) -> _End:
    if isinstance(source, kind):
        source.reset(location)
        return source
    return source(location)  # type: ignore[operator]


def _entries(metadata: dcp.Metadata) -> dict[str, Entry]:
    paths = metadata.planner_data if isinstance(metadata.planner_data, Mapping) else {}
    described, entries = metadata.state_dict_metadata, {}
    # Only the paths are in the order of the states, once ranks have shared out the writing.
    for name in dict.fromkeys([*filter(described.__contains__, paths), *described]):
        keys, stored = paths.get(name) or name.split("."), described[name]
        path = tuple(Index(key) if isinstance(key, int) else key for key in keys)
        if not isinstance(stored, dcp.TensorStorageMetadata):
            entries[name] = Entry(path)
        elif lacking := evidence.uncovered(stored):
            raise CorruptCheckpointError(f"{lacking} values of {name!r} are in none of the files")
        else:
            entries[name] = Entry(path, tuple(stored.size), stored.properties.dtype)
    return entries


def _everything(entries: Mapping[str, Entry]) -> Targets:
    """Targets that take no memory."""
    return {
        name: None if e.shape is None else torch.empty((), dtype=e.dtype).expand(e.shape)
        for name, e in entries.items()
    }


class _Opening(Located):
    """The reference format on any medium, with the endpoint or options of the manager's storage."""

    def __init__(self, opener: Opener, location: str) -> None:
        self._opener, self.checkpoint_id = opener, location

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.checkpoint_id = os.fspath(checkpoint_id or self.checkpoint_id)

    def _store(self) -> Store:
        return self._opener.store(self.checkpoint_id)


class _Writer(_Opening, ReferenceWriter):
    pass


class _Reader(_Opening, ReferenceReader):
    pass
