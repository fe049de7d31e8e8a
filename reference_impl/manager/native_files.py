"""Verifies and describes one item file of torch_checkpointing, in bounded memory."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch_checkpointing.storage.base_storage import ReadArgs, Storage

from reference_impl.layout import CorruptCheckpointError
from reference_impl.manager import evidence, trees, values
from reference_impl.manager.engine import Entry

_PART_BYTES = 8 << 20
Scanned = dict[str, tuple[Entry, Any]]


def scan(storage: Storage, file: Path, key: str, digest: int | None) -> Scanned:
    """Its leaves, and the values of those that are not tensors, which resharding drops."""
    with storage.stream_read(file, ReadArgs(pre_read_full_file=False)) as stream:
        hashed, first, is_small = xxhash.xxh3_64(), stream.read(_PART_BYTES) or b"", True
        hashed.update(first)
        while part := stream.read(_PART_BYTES):
            hashed.update(part)
            is_small = False
        if digest not in (None, hashed.intdigest()):
            raise CorruptCheckpointError(f"{file.name} fails its checksum")
        if not is_small:
            # Some objects need their tensors' values. The full read below raises what matters.
            with suppress(Exception):
                stream.seek(0)
                found = _leaves(stream, key, "meta")
                if not any(values.holds_tensor(value) for _, value in found.values()):
                    return found
    data = first if is_small else storage.read(file)
    try:
        return _leaves(io.BytesIO(data), key, "cpu")
    except Exception as error:
        if digest is None and evidence.is_broken_archive(data):
            raise CorruptCheckpointError(f"{file.name} is not a whole archive") from error
        raise


def _leaves(stream: Any, key: str, device: str) -> Scanned:
    item = torch.load(stream, map_location=device, weights_only=False)
    found: Scanned = {}
    for path, leaf in trees.leaves(trees.expand(item), (key,)):
        if isinstance(leaf.value, torch.Tensor):
            found[trees.dotted(path)] = Entry(path, tuple(leaf.value.shape), leaf.value.dtype), None
        else:
            found[trees.dotted(path)] = Entry(path), leaf.value
    return found
