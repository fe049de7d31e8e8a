"""What is stored on a service, seen through its adapter's fsspec file system."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from conformance.adapter import Location
from conformance.findings import Broken, describe
from conformance.media.snapshots import Snapshot, Stored, files
from conformance.process import channel


@dataclass(frozen=True)
class Files:
    """Without a file system, nothing is seen and nothing may be stored."""

    at: Location
    filesystem: Callable[[], Callable[[Location], tuple[Any, str]] | None]
    size: Callable[[], object]

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, str]]:
        channel.doing("using the adapter's filesystem=", slack=4)
        try:
            fs, root = self.filesystem()(self.at)  # type: ignore[misc]
            root = fs._strip_protocol(str(root)).rstrip("/")
            if self.at.uri.partition("/")[0] not in root:  # all else there is not ours to delete
                root = f"{root}/{self.at.uri}"
            fs.invalidate_cache()
            yield fs, root
        except Exception as error:
            raise Broken(f"The adapter's filesystem= raised {describe(error)}") from None

    def sizes(self) -> dict[str, int]:
        if not self.filesystem():
            return {}
        with self._opened() as (fs, root), suppress(FileNotFoundError):
            found, start = fs.find(root, detail=True), f"{root.lstrip('/')}/"
            names = {name.lstrip("/"): entry for name, entry in found.items()}
            return {
                name.removeprefix(start): int(entry["size"] or 0)
                for name, entry in names.items()
                if name.startswith(start) and entry["type"] == "file"
            }
        return {}

    def snapshot(self) -> Snapshot:
        with self._opened() as (fs, root):
            return {name: Stored(bytes(fs.cat_file(f"{root}/{name}"))) for name in self.sizes()}

    def restore(self, snapshot: Snapshot) -> None:
        """A file that is right already stays, and so keeps its attributes."""
        wanted = files(snapshot)
        present = files(self.snapshot()) if wanted else dict.fromkeys(self.sizes(), b"")
        with self._opened() as (fs, root):
            for name in present.keys() - wanted.keys():
                channel.doing("deleting through the adapter's filesystem=")
                fs.rm_file(f"{root}/{name}")  # rm() would take the name for a glob
        self.add({name: Stored(data) for name, data in wanted.items() if present.get(name) != data})

    def add(self, snapshot: Snapshot) -> None:
        for name, data in files(snapshot).items():
            with self._opened() as (fs, root):
                if not hasattr(fs, "split_path"):  # where there are buckets, there are no folders
                    fs.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
                fs.pipe_file(f"{root}/{name}", data)
