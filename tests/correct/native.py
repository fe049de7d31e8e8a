"""A pack file for each rank, written and synced by libc, out of sight of Python's I/O."""

import contextlib
import ctypes
import errno
import os
from pathlib import Path

from conformance import Backend

from . import common

libc = ctypes.CDLL(None, use_errno=True)
# Only the fixed arguments: the mode is variadic.
libc.open.argtypes = [ctypes.c_char_p, ctypes.c_int]
libc.write.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
libc.write.restype = ctypes.c_ssize_t


def call(function, *args):
    args = [os.fsencode(arg) if isinstance(arg, str | Path) else arg for arg in args]
    while (result := function(*args)) < 0:
        code = ctypes.get_errno()
        if code != errno.EINTR:
            raise OSError(code, f"{function.__name__}: {os.strerror(code)}")
    return result


@contextlib.contextmanager
def synced(path, flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
    descriptor = call(libc.open, path, flags | os.O_CLOEXEC, 0o666)
    try:
        yield descriptor
        call(libc.fsync, descriptor)
    finally:
        call(libc.close, descriptor)


def sync_folder(folder):
    with synced(folder, os.O_RDONLY):
        pass


def make_folder(folder):
    if not folder.parent.is_dir():
        make_folder(folder.parent)
    with contextlib.suppress(FileExistsError):
        call(libc.mkdir, folder, 0o777)
    sync_folder(folder.parent)


def write_all(descriptor, data):
    while data:
        data = data[call(libc.write, descriptor, data, len(data)) :]


class NativeWriter(common.Writer):
    def store(self, shard, payloads):
        make_folder(Path(self.path).absolute())
        offset = 0
        with synced(Path(self.path, shard.name)) as descriptor:
            for data in payloads:
                write_all(descriptor, data)
                yield (shard.name, offset), data
                offset += len(data)
        sync_folder(self.path)

    def publish(self, manifest):
        draft = Path(self.path, "manifest.draft")
        with synced(draft) as descriptor:
            write_all(descriptor, manifest)
        call(libc.rename, draft, Path(self.path, "manifest"))
        sync_folder(self.path)
        common.sweep(self.path, self.needed, lambda path: call(libc.unlink, path))


class NativeReader(common.Reader):
    def manifest(self, rank):
        return Path(self.path, "manifest").read_bytes()

    def fetch(self, blob):
        name, offset = blob.address
        with Path(self.path, name).open("rb") as pack:
            pack.seek(offset)
            return pack.read(blob.size)


backend = Backend(
    name="native",
    writer=lambda at: NativeWriter(str(at)),
    reader=lambda at: NativeReader(str(at)),
)
