"""Saves and loads with torch_checkpointing, through its configured Storage.

The files are that package's own. The commit is done here, because the package writes
`metadata.pkl` before the other ranks have finished, and gathers it through CUDA.
"""

import functools
import pickle
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor
from torch_checkpointing import CheckpointManager, ItemSpec
from torch_checkpointing.checkpoint_writer import CheckpointWriterConfig
from torch_checkpointing.config import SyncCheckpointSaverConfig
from torch_checkpointing.default_resharder import DefaultResharder, ReshardingReadStrategy
from torch_checkpointing.distributed_metadata import (
    DistributedItemMetadata,
    DistributedMetadata,
    GlobalObjectMetadata,
)
from torch_checkpointing.dtensor_metadata import (
    DeviceMeshSpec,
    DTensorShardingMetadata,
    ReplicateSpec,
    get_device_mesh_spec,
)
from torch_checkpointing.storage.base_storage import ReadArgs, StorageConfig
from torch_checkpointing.storage.base_storage import Storage as NativeStorage
from torch_checkpointing.storage.filesystem import LocalFileSystemStorage

from reference_impl import compat, layout
from reference_impl.manager import trees, values
from reference_impl.manager.engine import Entry, Opened, Targets, Write
from reference_impl.manager.native_files import scan
from reference_impl.manager.native_storage import choose_storages
from reference_impl.manager.ranks import Ranks
from reference_impl.stores import Storage
from reference_impl.stores.local import sync
from reference_impl.writer import DigestingStream, compact

_METADATA = "metadata.pkl"
_DIGESTS = "xxh3"  # an extra key of the metadata, which the package ignores
_KEY = re.compile(r"[a-zA-Z0-9_-]+")
_ITEM_FILE = re.compile(rf"({_KEY.pattern})_([0-9]+)\.pt")


@dataclass(frozen=True)
class NativeEngine:
    config: StorageConfig
    keys: frozenset[str]
    overwrites_atomically: bool = False

    @property
    def write(self) -> Write:
        return functools.partial(_write, self.config)

    def probe(self, location: str) -> bool:
        return bool(_read_metadata(self.config.create_storage(), Path(location)))

    def open(self, location: str, keys: Collection[str], ranks: Ranks) -> Opened:
        storage, folder = ranks.each(self.config.create_storage), Path(location)
        digests = ranks.first(lambda: _item_files(storage, folder))
        matches = filter(None, map(_ITEM_FILE.fullmatch, digests))
        files = sorted((int(match[2]), match[1], match[0]) for match in matches)
        shares = ranks.gather(
            lambda: [
                (rank, scan(storage, folder / name, key, digests[name]))
                for rank, key, name in files
                if key in keys and rank % ranks.size == ranks.rank
            ]
        )
        found: dict[str, tuple[Entry, Any]] = {}
        for _, scanned in sorted((s for share in shares for s in share), key=lambda s: s[0]):
            for name, leaf in scanned.items():
                found.setdefault(name, leaf)
        entries = {name: entry for name, (entry, _) in found.items()}
        entries |= {key: Entry((key,)) for _, key, _ in files if key not in keys}
        # The package first opens a file with meta tensors, which a generator in it cannot bear.
        whole = {entry.path[0] for entry, value in found.values() if values.holds_tensor(value)}

        def read(targets: Targets, only_verify: Collection[str] = ()) -> dict[str, Any]:
            tensors = {
                entries[name].path: target
                for name, target in targets.items()
                if target is not None and name not in only_verify  # the scan has done that
            }
            for is_whole in False, True:
                chosen = {p: t for p, t in tensors.items() if (p[0] in whole) == is_whole}
                _read_tensors(self.config, location, chosen, _Resharder(ranks.rank, is_whole))
            return {name: found[name][1] for name, target in targets.items() if target is None}

        return Opened(entries, read, type(storage) is LocalFileSystemStorage)

    def is_data(self, name: str) -> bool:
        match = _ITEM_FILE.fullmatch(name)
        return name == f"{_METADATA}.tmp" or bool(match and match[1] in self.keys)

    def confirm(self, location: str, doubt: str | None, ranks: Ranks) -> None:
        """The commit has looked for each rank's files."""

    def damage(self, location: str, error: Exception) -> str | None:
        """`open` itself tells damage from other errors."""

    def tidy(self, location: str) -> None:
        """It never overwrites in place."""


def native_engine(folder: str, keys: Collection[str], storage: Any) -> tuple[NativeEngine, Storage]:
    if bad := [key for key in keys if not _KEY.fullmatch(key)]:
        raise ValueError(f"engine='native' needs states named by letters, digits, - and _: {bad}")
    config, listed = choose_storages(folder, storage)
    return NativeEngine(config, frozenset(keys)), listed


def _write(config: StorageConfig, location: str, state: dict[str, Any], ranks: Ranks) -> None:
    def write_items() -> tuple[dict[str, int], dict[trees.KeyPath, Any]]:
        recorder = _Recorder(config.create_storage())
        with closing(_manager(_Ready(recorder), ItemSpec())) as manager:
            manager.save(location, trees.rebuilt(state, _without_spare_storage))
        return recorder.digests, {
            _stored_path(path): (_sharding(leaf.value, ranks.rank), isinstance(leaf.value, DTensor))
            for path, leaf in trees.leaves(trees.expand(state))
            if isinstance(leaf.value, torch.Tensor)
        }

    def commit() -> None:
        metadata = _describe([tensors for _, tensors in written]).to_dict()
        metadata[_DIGESTS] = {name: d for digests, _ in written for name, d in digests.items()}
        storage, folder = config.create_storage(), Path(location)
        if lost := sorted(metadata[_DIGESTS].keys() - _names(storage, folder)):
            raise FileNotFoundError(
                f"{location} lacks {lost[:3]}. All ranks need the same folder, and no other job"
                " may clear it."
            )
        pending = folder / f"{_METADATA}.tmp"
        storage.write(pending, layout.seal(pickle.dumps(metadata)))
        _sync(storage, pending, folder)
        storage.rename(pending, folder / _METADATA)
        _sync(storage, folder, folder.parent)

    written = ranks.gather(write_items)
    ranks.first(commit)


def _without_spare_storage(_: trees.KeyPath, value: Any) -> Any:
    """torch.save would store all of the storage that a view looks into."""

    def own(part: torch.Tensor) -> torch.Tensor:
        return part if part.untyped_storage().nbytes() <= part.nbytes else compact(part)

    return compat.map_local(value, own) if isinstance(value, torch.Tensor) else value


def _manager(config: StorageConfig, spec: ItemSpec) -> CheckpointManager:
    alone = CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
    saver = SyncCheckpointSaverConfig(writer_config=alone)
    return CheckpointManager.Config(default=spec, save=saver, storage_config=config).build()


def _sharding(tensor: torch.Tensor, rank: int) -> DTensorShardingMetadata:
    if isinstance(tensor, DTensor):
        return DTensorShardingMetadata.from_dtensor(tensor)
    return DTensorShardingMetadata(
        global_shape=tuple(tensor.shape),
        dtype=str(tensor.dtype),
        stride=tuple(tensor.stride()),
        mesh_spec=_mesh((rank,)),
        placements=(ReplicateSpec(),),
    )


def _stored_path(path: trees.KeyPath) -> trees.KeyPath:
    """The package must be able to read the metadata without this one."""
    return tuple(int(key) if isinstance(key, trees.Index) else key for key in path)


def _mesh(ranks: tuple[int, ...]) -> DeviceMeshSpec:
    return get_device_mesh_spec("cpu", (len(ranks),), ranks)


def _describe(by_rank: list[dict[trees.KeyPath, Any]]) -> DistributedMetadata:
    """The package's metadata. A plain tensor is replicated over just the ranks that hold it."""
    holders: dict[trees.KeyPath, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, tensors in enumerate(by_rank):
        for path, (sharding, sharded) in tensors.items():
            kind = sharding if sharded else replace(sharding, mesh_spec=_mesh((0,)))
            holders[path][kind, sharded].append(rank)
    items: dict[str, dict[Any, list[GlobalObjectMetadata]]] = defaultdict(dict)
    for path, kinds in holders.items():
        items[path[0]][path[1:]] = [
            GlobalObjectMetadata(
                kind if sharded else replace(kind, mesh_spec=_mesh(tuple(ranks))),
                tuple(r for r in ranks if not sharded or r in kind.mesh_spec.mesh_data),
            )
            for (kind, sharded), ranks in kinds.items()
        ]
    layouts: dict[int, Any] = dict.fromkeys(range(len(by_rank)))
    described = {key: DistributedItemMetadata(item, layouts) for key, item in items.items()}
    return DistributedMetadata(described, len(by_rank))


def _read_metadata(storage: NativeStorage, folder: Path) -> dict[str, Any]:
    return layout.unseal(storage.read(folder / _METADATA), dict, str(folder / _METADATA))


def _item_files(storage: NativeStorage, folder: Path) -> Mapping[str, int | None]:
    """Each file and its digest. Checkpoints that the package saved by itself have none."""
    digests, names = _read_metadata(storage, folder).get(_DIGESTS, {}), _names(storage, folder)
    if lost := sorted(digests.keys() - names):
        raise layout.CorruptCheckpointError(f"{lost[0]} is missing")
    return digests or dict.fromkeys(names)


def _names(storage: NativeStorage, folder: Path) -> set[str]:
    return {name.rpartition("/")[2] for name in storage.ls(folder)}


def _read_tensors(
    config: StorageConfig,
    location: str,
    tensors: Mapping[trees.KeyPath, torch.Tensor],
    resharder: DefaultResharder,
) -> None:
    into: dict[str, Any] = {}
    for path, tensor in tensors.items():
        if tensor.numel():
            path = _stored_path(path)
            parent = functools.reduce(lambda at, key: at.setdefault(key, {}), path[:-1], into)
            parent[path[-1]] = tensor
    if into:
        cached = _Ready(_Cached(config.create_storage()))
        with closing(_manager(cached, ItemSpec(resharder=resharder))) as manager:
            manager.load(location, into=into, strict=True)


class _Resharder(DefaultResharder):
    """Always reads by the metadata: a rank's own file may not exist, or may lack a tensor."""

    def __init__(self, rank: int, reads_whole_files: bool) -> None:
        kinds = ReshardingReadStrategy
        super().__init__(read_strategy=kinds.FULL_FILE if reads_whole_files else kinds.AUTO)
        self._rank = rank

    def should_reshard(self, source_metadata: Any, target_metadata: Any) -> bool:
        return True

    def extract_sharding_metadata(self, item_key: str, item_value: Any) -> dict[Any, Any]:
        found = trees.leaves(trees.expand(item_value))
        return {_stored_path(path): _sharding(leaf.value, self._rank) for path, leaf in found}


class _Wrapped:
    def __init__(self, storage: NativeStorage) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


class _Cached(_Wrapped):
    """A Storage that does not bypass the page cache, where the scan has just put each file."""

    def stream_read(self, path: Path, read_args: ReadArgs | None = None) -> Any:
        return self._storage.stream_read(path, read_args and replace(read_args, direct_io=False))


class _Recorder(_Wrapped):
    """A Storage that digests and syncs each item file, and lets no write error be masked."""

    def __init__(self, storage: NativeStorage) -> None:
        super().__init__(storage)
        self.digests: dict[str, int] = {}

    @contextmanager
    def get_write_stream(self, path: Path, data: object) -> Iterator[DigestingStream]:
        with self._storage.get_write_stream(path, data) as sink:
            stream = DigestingStream(cast(Any, sink))
            try:
                yield stream
            finally:
                if stream.error:
                    raise stream.error
        _sync(self._storage, path, path.parent)
        self.digests[path.name] = stream.digest.intdigest()


@dataclass
class _Ready(StorageConfig):
    storage: Any

    def create_storage(self) -> NativeStorage:
        return cast(NativeStorage, self.storage)


def _sync(storage: NativeStorage, *paths: Path) -> None:
    """The package never calls fsync, and retention is about to delete the older steps."""
    if type(storage) is LocalFileSystemStorage:
        for path in paths:
            sync(path)
