"""torch_checkpointing's local storage, with one fault at a time."""

import glob
import io
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import boto3

from conformance import Storage
from tests.planted import plant

try:
    from torch_checkpointing.storage.base_storage import StorageConfig
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorage as Local
except ImportError:  # the checks are then unavailable, and their tests are skipped
    StorageConfig = Local = object


@dataclass
class Config(StorageConfig):
    storage: type
    extra: object = None
    use_direct_io: bool = False

    def create_storage(self):
        return self.storage(self)


def breaks(check, outcome, says):
    def register(cls):
        cls.adapter = Storage(name=cls.__name__, config=lambda at: Config(cls))
        plant(f"storage.{check}", outcome, says, f"{cls.__name__}.adapter")
        return cls

    return register


@breaks("writes-any-size", "wrong-data", "size of 1: .* gave 512 bytes for 1")
class PadsToBlocks(Local):
    def write(self, path, data):
        super().write(path, bytes(data) + bytes(-len(data) % 512))


@breaks("writes-any-buffer", "wrong-data", "array-of-doubles.* gave 120 bytes for 960")
class CountsItems(Local):
    def write(self, path, data):
        super().write(path, memoryview(data).cast("B")[: len(data)])


@breaks("writes-replace", "wrong-data", "gave 900 bytes for 40")
class NeverTruncates(Local):
    def write(self, path, data):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(data)


class Gathering(io.RawIOBase):
    def __init__(self, path):
        self.path, self.pieces = path, []

    def write(self, data):
        self.pieces.append(data)
        return len(data)

    def __exit__(self, *_):
        Path(self.path).write_bytes(b"".join(self.pieces))


@breaks("streams-write-any-pieces", "wrong-data", r"stream_write\(\) got pieces.*differ from byte")
class KeepsTheCallersBuffers(Local):
    def stream_write(self, path):
        return Gathering(path)


class Overcounting(io.BytesIO):
    def readinto(self, buffer):
        return len(buffer) if super().readinto(buffer) else 0


@breaks(
    "streams-read-in-parts",
    "wrong-data",
    r"readinto\(\) on file-150001, .* at 74104 gave 100000 bytes",
)
class ReportsFullBuffers(Local):
    def stream_read(self, path, read_args=None):
        return Overcounting(Path(path).read_bytes())


class Absolute(io.BytesIO):
    def seek(self, offset, whence=0):
        return super().seek(abs(offset))


@breaks("streams-seek", "other", r"seek\(500, 1\) from 43 and tell\(\) gave \(500, 500\)")
class IgnoresWhence(Local):
    def stream_read(self, path, read_args=None):
        return Absolute(Path(path).read_bytes())


@breaks("known-size-is-validated", "wrong-data", "known_size_bytes=600 gave 600 bytes for 1000")
class TrustsTheKnownSize(Local):
    def read(self, path, read_args=None):
        return super().read(path)[: read_args and read_args.known_size_bytes]


@breaks("missing-file-raises", "wrong-data", r"getsize\('file-1'\) returned")
class MissingIsEmpty(Local):
    def getsize(self, path):
        return super().getsize(path) if self.exists(path) else 0


@breaks("failed-write-is-reported", "wrong-data", r"^Write\(\) .*cut short.* It returned")
@breaks("failed-save-is-reported", "unloadable", "Nothing raised. load")
class SwallowsErrors(Local):
    def write(self, path, data):
        with suppress(OSError):
            super().write(path, data)

    def rename(self, *arguments, **options):
        with suppress(OSError):
            super().rename(*arguments, **options)


@breaks("exists-and-isdir-agree", "wrong-data", r"exists\('step'\) gave True")
class ExistsByPrefix(Local):
    def exists(self, path):
        return bool(glob.glob(f"{path}*"))


@breaks("mkdir-creates", "refused", "was there already.*FileExistsError")
class MakesOnlyNewDirectories(Local):
    def mkdir(self, path, recursive=True):
        os.makedirs(path)


@breaks("ls-gives-child-names", "wrong-data", "gave 1000 of 1100 entries")
class ListsOnePage(Local):
    def ls(self, path):
        return super().ls(path)[:1000]


@breaks("glob-matches-one-level", "wrong-data", "not the whole paths")
class GlobsBareNames(Local):
    def glob(self, pattern):
        return [os.path.basename(each) for each in super().glob(pattern)]


@breaks("delete-removes-one-file", "unloadable", r"read\('step-1/a.bak'\) raised FileNotFound")
class DeletesByPrefix(Local):
    def delete(self, path):
        for each in glob.glob(f"{path}*"):
            os.remove(each)


@breaks("rmdir-removes-one-tree", "unloadable", r"read\('step-10/a'\) raised FileNotFound")
class RemovesByPrefix(Local):
    def rmdir(self, path):
        for each in glob.glob(f"{path}*/"):
            shutil.rmtree(each)


@breaks("names-are-literal", "unloadable", r"delete\('run\?'\).*read\('run1'\) raised")
class DeletesByGlob(Local):
    def delete(self, path):
        for each in glob.glob(str(path)):
            os.remove(each)


@breaks("remap-path-is-a-name", "other", "gave 'acme://a' for")
class RemapsTheLastPart(Local):
    def remap_path(self, path):
        return f"acme://{path.name}"


@breaks("rename-directory-to-absent", "wrong-data", r"also has \['src'\]")
@breaks("rename-file-to-absent", "wrong-data", r"also has \['src'\]")
class Copies(Local):
    def rename(self, source, target, **options):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


@breaks("rename-directory-to-empty-directory", "unloadable", r"returned. read\('dst/a'\) raised")
@breaks("rename-directory-to-populated-directory", "wrong-data", "although it must raise")
@breaks("rename-file-to-directory", "wrong-data", "although it must raise")
class Nests(Local):
    def rename(self, source, target, **options):
        shutil.move(source, target)


@breaks("rename-directory-to-file", "wrong-data", "although it must raise")
class ClearsTheWay(Local):
    def rename(self, source, target, **options):
        if target.is_file():
            target.unlink()
        super().rename(source, target, **options)


@breaks("rename-file-to-file", "refused", "raised FileExistsError")
class NeverReplaces(Local):
    def rename(self, source, target, **options):
        if target.exists():
            raise FileExistsError(target)
        super().rename(source, target, **options)


@breaks("rename-with-background-cleanup", "unloadable", r"=True\) returned. read\('dst/a'\) raised")
class RenamesLater(Local):
    def rename(self, source, target, is_directory=False, background_cleanup=False):
        if background_cleanup:
            threading.Timer(3600, super().rename, (source, target)).start()
        else:
            super().rename(source, target)


@breaks("rename-of-nothing-raises", "other", "there is no 'src'")
class RenamesWhatItFinds(Local):
    def rename(self, source, target, **options):
        if source.exists():
            super().rename(source, target, **options)


@breaks("any-history-matches-the-model", "wrong-data", r"^After (\w+\([^:]*?\)(, )?){1,3}: getsize")
class CachesSizes(Local):
    """Writes drop a cached size, but a rename does not."""

    def __init__(self, config):
        super().__init__(config)
        self.sizes = {}

    def getsize(self, path):
        return self.sizes.setdefault(path, super().getsize(path))

    def write(self, path, data):
        self.sizes.pop(path, None)
        super().write(path, data)

    def stream_write(self, path):
        self.sizes.pop(path, None)
        return super().stream_write(path)


@breaks("checkpoints-round-trip", "unloadable", r"load\(1\) raised")
class KeepsStreamsInMemory(Local):
    def stream_write(self, path):
        return io.BytesIO()


unpicklable = Storage(name="unpicklable", config=lambda at: Config(Local, threading.Lock()))
plant("storage.async-checkpoints-round-trip", "refused", "pickle", "unpicklable")


@breaks("killed-save-is-new-or-nothing", "unloadable", "Killed after rename.*A resume raised")
class SetsNeighboursAside(Local):
    def rename(self, source, target, **options):
        aside = [each for each in target.parent.iterdir() if each not in (source, target)]
        for each in aside:
            each.rename(f"{each}.aside")
        try:
            super().rename(source, target, **options)
        finally:
            for each in aside:
                os.rename(f"{each}.aside", each)


@breaks("failed-delete-is-reported", "wrong-data", "It returned, and .* stayed")
class IgnoresErrorsWhileDeleting(Local):
    def rmdir(self, path):
        shutil.rmtree(path, ignore_errors=True)


class Borrowed(io.RawIOBase):
    def __init__(self, file):
        self.seek, self.readinto = file.seek, file.readinto


@breaks("threads-read-at-once", "wrong-data", "On one of 4 threads, a read at")
class KeepsOneHandleOfAFile(Local):
    def stream_read(self, path, read_args=None):
        return Borrowed(vars(self).setdefault("files", {}).setdefault(path, io.FileIO(path)))


@dataclass
class IgnoresRefusedKeys(StorageConfig):
    endpoint_url: str

    def create_storage(self):
        from reference_impl.native_s3 import S3StorageConfig

        storage = S3StorageConfig(endpoint_url=self.endpoint_url).create_storage()
        s3 = boto3.client("s3")

        def rmdir(path):
            bucket, _, key = storage.remap_path(path).removeprefix("s3://").partition("/")
            pages = s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=f"{key}/"):
                if keys := [{"Key": entry["Key"]} for entry in page.get("Contents", ())]:
                    s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})

        storage.rmdir = rmdir
        return storage


bulk = Storage(name="bulk", medium="s3", config=lambda at: IgnoresRefusedKeys(at.endpoint_url))
plant(
    "storage.failed-delete-is-reported", "wrong-data", r"one 200 .*\['step/sub/c'\] stayed", "bulk"
)
