"""Pairs a torch_checkpointing Storage with a manager Storage that sees the same files."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_checkpointing.storage.base_storage import StorageConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from reference_impl import stores
from reference_impl.stores import LocalStorage, S3Storage, Storage
from reference_impl.stores.base import Listing


def choose_storages(folder: str, given: Any) -> tuple[StorageConfig, Storage]:
    """`given` is either of the two; the other follows from it, or from the folder's scheme."""
    if isinstance(given, StorageConfig):
        if type(given) is not LocalFileSystemStorageConfig:
            return given, _Adapter(given)
        if "://" in folder:
            raise ValueError(f"storage={given!r} is local, and folder={folder!r} is not")
        return given, LocalStorage()
    if not isinstance(given, Storage) or isinstance(given, type):
        raise ValueError(f"storage={given!r} must be a StorageConfig or a reference_impl.Storage")
    if not stores.supports(folder):
        raise ValueError(f"engine='native' needs a StorageConfig as storage for folder={folder!r}")
    if "://" not in folder:
        # Direct I/O fails on ext4 and others, whose writes must be aligned.
        return LocalFileSystemStorageConfig(use_direct_io=False), given
    from reference_impl.native_s3 import S3StorageConfig

    endpoint_url = given.endpoint_url if isinstance(given, S3Storage) else None
    return S3StorageConfig(endpoint_url=endpoint_url), given


class _Adapter:
    def __init__(self, config: StorageConfig) -> None:
        self._storage = config.create_storage()

    def list(self, folder: str) -> Listing:
        try:
            names = {name.rstrip("/").rpartition("/")[2] for name in self._storage.ls(Path(folder))}
        except FileNotFoundError:
            return Listing()
        folders = {name for name in names if self._storage.isdir(Path(folder, name))}
        return Listing(folders, names - folders)

    def touch(self, file: str) -> None:
        self._storage.mkdir(Path(file).parent)
        self._storage.write(Path(file), b"")

    def delete_file(self, file: str) -> None:
        with suppress(FileNotFoundError):
            self._storage.delete(Path(file))

    def delete_folder(self, folder: str, first: Collection[str]) -> None:
        for name in first:
            self.delete_file(f"{folder}/{name}")
        with suppress(FileNotFoundError):
            self._storage.rmdir(Path(folder))
