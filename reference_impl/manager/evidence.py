"""Looks at the bytes of a checkpoint in stock DCP's layout, without the backend's reader."""

import io
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

from reference_impl import layout
from reference_impl.stores import BuiltInStorage, Storage
from reference_impl.stores.base import Store


def planned(metadata: dcp.Metadata) -> Iterator[MetadataIndex]:
    """The index of each item that has any bytes."""
    for name, stored in metadata.state_dict_metadata.items():
        if not isinstance(stored, dcp.TensorStorageMetadata):
            yield MetadataIndex(name)
            continue
        yield from (MetadataIndex(name, c.offsets) for c in stored.chunks if math.prod(c.sizes))


def uncovered(stored: dcp.TensorStorageMetadata) -> int:
    """How many values of a tensor lie in none of its chunks. DCP would leave them as they are."""
    sizes = {
        tuple(chunk.offsets): math.prod(chunk.sizes) for chunk in stored.chunks if all(chunk.sizes)
    }
    return max(0, math.prod(stored.size) - sum(sizes.values()))


@dataclass(frozen=True)
class Files:
    """Each method says what is wrong, or gives None if it finds nothing or cannot tell."""

    storage: Storage
    location: str

    def torn_metadata(self, error: Exception) -> str | None:
        store, name = self._store(), layout.metadata_name()
        if store is None or name not in store.names():
            return None
        data = store.read(name)
        is_pickle = data[:1] in (b"", pickle.PROTO) or isinstance(error, pickle.UnpicklingError)
        return f"{name} is not a whole pickle" if is_pickle and layout.is_torn(data) else None

    def missing_data(self, metadata: dcp.Metadata) -> str | None:
        if (extents := _extents(metadata)) is None:
            return None
        store = self._store()
        sizes: Mapping[str, float] = (
            store.sizes()
            if store
            else dict.fromkeys(self.storage.list(self.location).files, math.inf)
        )
        if layout.metadata_name() not in sizes:
            return None
        if lost := [index.fqn for index in planned(metadata) if index not in metadata.storage_data]:
            return f"the metadata has no place for {lost[0]!r}"
        for name, found in extents.items():
            if name not in sizes:
                return f"{name} is missing"
            if sizes[name] < max(extent.offset + extent.length for extent in found):
                return f"{name} is cut short"
        return None

    def bad_record(self, metadata: dcp.Metadata) -> str | None:
        """It reads every byte. Each record of `torch.save` is a zip archive, with checksums."""
        store = self._store()
        if store is None or layout.metadata_name() not in store.names():
            return None
        for name, extents in (_extents(metadata) or {}).items():
            for extent in extents:
                data = bytearray(extent.length)
                with store.read_range(name, extent.offset, extent.length) as source:
                    layout.fill(source, memoryview(data))
                if data.startswith(b"PK") and is_broken_archive(data):
                    return f"the record at byte {extent.offset} of {name} is broken"
        return None

    def _store(self) -> Store | None:
        storage = self.storage
        return storage.store(self.location) if isinstance(storage, BuiltInStorage) else None


def is_broken_archive(data: bytes | bytearray) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be told to leave it out
                    archive.read(member)
    except (zipfile.BadZipFile, EOFError, ValueError):
        return True
    return False


def _extents(metadata: dcp.Metadata) -> dict[str, list[Any]] | None:
    """By file. None unless they are all in plain files that lie beside the metadata."""
    if not isinstance(metadata.storage_data, Mapping):
        return None
    found = defaultdict(list)
    for extent in metadata.storage_data.values():
        is_stock = all(hasattr(extent, name) for name in ("relative_path", "offset", "length"))
        if not is_stock or "/" in extent.relative_path:
            return None
        found[extent.relative_path].append(extent)
    return found
