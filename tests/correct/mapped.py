"""Write-once: files are filled through mmap in hidden folders, and a symlink publishes them."""

import mmap
import os
from pathlib import Path

from conformance import Backend

from . import common


def write_mapped(path, data):
    with path.open("x+b") as file:
        if not data:
            return
        # Real blocks first, or a full disk would be SIGBUS instead of an error.
        os.posix_fallocate(file.fileno(), 0, len(data))
        with mmap.mmap(file.fileno(), len(data)) as view:
            view[:] = data
            view.flush()


class MappedWriter(common.Writer):
    checksums = True

    def prepare_global_plan(self, plans):
        if Path(self.path, "published").is_symlink():
            raise FileExistsError(f"{self.path} already holds a checkpoint")
        return super().prepare_global_plan(plans)

    def store(self, shard, payloads):
        Path(self.path, f".{shard.attempt}").mkdir(parents=True)
        for number, data in enumerate(payloads):
            name = f".{shard.attempt}/{number}"
            write_mapped(Path(self.path, name), data)
            yield name, data

    def publish(self, manifest):
        write_mapped(Path(self.path, f".{self.shard.attempt}", "manifest"), manifest)
        Path(self.path, "published").symlink_to(f".{self.shard.attempt}", target_is_directory=True)


class MappedReader(common.Reader):
    checksums = True

    def manifest(self, rank):
        return Path(self.path, "published", "manifest").read_bytes()

    def fetch(self, blob):
        return Path(self.path, blob.address).read_bytes()


backend = Backend(
    name="mapped",
    writer=lambda at: MappedWriter(str(at)),
    reader=lambda at: MappedReader(str(at)),
)
