"""A folder on any fsspec file system. It is as atomic and durable as that file system."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from reference_impl.stores.base import Listing, Store


class FsspecStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self.fs, self.folder = fsspec.core.url_to_fs(url, **options)
        self.fs.invalidate_cache()
        self.is_local = type(self.fs) is fsspec.get_filesystem_class("file")
        self._has_buckets = hasattr(self.fs, "split_path")

    @contextmanager
    def create(self, name: str) -> Iterator[Any]:
        if not self._has_buckets:  # or it would create the bucket
            self.fs.makedirs(self.folder, exist_ok=True)
        try:
            with self.fs.open(f"{self.folder}/{name}", "wb") as file:
                yield file
        except BaseException:
            with suppress(OSError):
                self.delete([name])
            raise

    def publish(self, name: str, data: bytes) -> None:
        with self.create(name) as file:
            file.write(data)

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(f"{self.folder}/{name}"))

    @contextmanager
    def read_range(self, name: str, offset: int, length: int) -> Iterator[Any]:
        with self.fs.open(f"{self.folder}/{name}", "rb") as file:
            file.seek(offset)
            yield file

    def listing(self) -> Listing:
        try:
            entries = self.fs.ls(self.folder, detail=True)
        except FileNotFoundError as error:
            # Object stores give the same error for a missing bucket as for an unused prefix.
            if self._has_buckets and not self.fs.exists(self.fs.split_path(self.folder)[0]):
                raise OSError(f"the bucket of {self._url} does not exist") from error
            return Listing()
        folders: set[str] = set()
        files: set[str] = set()
        for entry in entries:
            if entry["name"].strip("/") != self.folder.strip("/"):
                name = entry["name"].rstrip("/").rpartition("/")[2]
                (folders if entry["type"] == "directory" else files).add(name)
        return Listing(folders, files)

    def sizes(self) -> dict[str, int]:
        return {name: self.fs.size(f"{self.folder}/{name}") for name in self.names()}

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self.fs.rm_file(f"{self.folder}/{name}")

    def delete_all(self, first: Collection[str]) -> None:
        listing = self.listing()
        self.delete(sorted(listing.files, key=lambda name: name not in first))
        for name in listing.folders:
            FsspecStore(f"{self._url}/{name}", self._options).delete_all(())
        if not self._has_buckets:
            with suppress(FileNotFoundError):
                self.fs.rmdir(self.folder)
