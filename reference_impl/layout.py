"""The stored format: stock DCP, plus checksums in places that a stock reader ignores.

Each item's extent carries its XXH3 digest as an extra attribute. That of a large tensor also says
where its values lie in the `torch.save` record, so that reading them needs no parsing. The metadata
pickle is followed by a trailer with its own digest; unpickling stops before it.
"""

import io
import pickle
import pickletools
import re
import sys
from typing import Any, TypeVar

import torch
import xxhash
from torch.distributed.checkpoint import Metadata

from reference_impl.compat import stock_extent
from reference_impl.stores.base import Source

T = TypeVar("T")
Values = tuple[int, str, tuple[int, ...], str]  # offset, dtype, shape and byte order

_TRAILER = b"\nxxh3-v1:"
_DIGEST_BYTES = 8
_RANK_FILE = re.compile(r"__(\d+)(?:_[0-9a-f]+\.distcp|\.metadata(?:\.tmp)?)")


class CorruptCheckpointError(Exception):
    """Stored bytes are not the ones that were saved."""


def metadata_name(rank: int | None = None) -> str:
    """The commit marker: of the whole checkpoint, or of one rank's uncoordinated save."""
    return ".metadata" if rank is None else f"__{rank}.metadata"


def data_name(rank: int, token: str) -> str:
    """A name that no other save uses, so an overwrite never touches committed data."""
    return f"__{rank}_{token}.distcp"


def owner(name: str) -> int | None:
    """The rank that a DCP file belongs to, or None for any other name."""
    match = _RANK_FILE.fullmatch(name)
    return int(match[1]) if match else None


def extent(file: str, offset: int, length: int, digest: int, values: Values | None = None) -> Any:
    stored = stock_extent(file, offset, length)
    stored.xxh3 = digest
    if values is not None:
        stored.values = values
    return stored


def describe_values(tensor: torch.Tensor, start: int) -> Values | None:
    """For a contiguous tensor whose bytes begin at `start` of its record."""
    if type(tensor) is not torch.Tensor or tensor.is_quantized:
        return None
    return start, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), sys.byteorder


def tensor_in(stored: Any, data: memoryview) -> torch.Tensor:
    """The tensor in a record. It may share `data`'s memory, so use it before `data` changes."""
    start, dtype, shape, byte_order = getattr(stored, "values", (0, "", (), None))
    if byte_order != sys.byteorder:
        tensor: torch.Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return tensor
    count = torch.Size(shape).numel()
    return torch.frombuffer(data, dtype=getattr(torch, dtype), count=count, offset=start).view(
        shape
    )


def verify(stored: Any, data: memoryview, what: str) -> None:
    """Raise unless `data` matches the extent's digest. Stock checkpoints have none."""
    digest = getattr(stored, "xxh3", None)
    if digest is not None and xxhash.xxh3_64_intdigest(data) != digest:
        raise CorruptCheckpointError(f"{what} in {stored.relative_path} fails its checksum")


def fill(source: Source, data: memoryview) -> bool:
    """False if `source` ends first."""
    while data and (count := source.readinto(data)):
        data = data[count:]
    return not data


def is_torn(pickled: bytes) -> bool:
    """Whether no process at all could unpickle it. Nothing is imported or run to find out."""
    try:
        for _ in pickletools.genops(pickled):
            pass
    except ValueError:
        return True
    return False


def encode_metadata(metadata: Metadata) -> bytes:
    return seal(pickle.dumps(metadata))


def decode_metadata(data: bytes, what: str) -> Metadata:
    return unseal(data, Metadata, what)


def seal(pickled: bytes) -> bytes:
    return pickled + _TRAILER + xxhash.xxh3_64_digest(pickled)


def unseal(data: bytes, kind: type[T], what: str) -> T:
    """Unpickle `data`, after checking its trailer if it has one."""
    body, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    sealed = body.endswith(_TRAILER)
    if sealed and xxhash.xxh3_64_digest(body[: -len(_TRAILER)]) != digest:
        raise CorruptCheckpointError(f"{what} fails its checksum")
    try:
        value = pickle.loads(data)
    except Exception as error:
        # A whole pickle may name a class that this process lacks, or that has changed.
        if sealed or not is_torn(data):
            raise
        raise CorruptCheckpointError(f"{what} cannot be decoded: {error!r}") from error
    if not isinstance(value, kind):
        raise CorruptCheckpointError(f"{what} holds a {type(value).__name__}, not {kind.__name__}")
    return value
