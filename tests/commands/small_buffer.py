"""A writer whose stream raises in the middle of torch.save."""

import io
from contextlib import contextmanager

from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter

from conformance import Backend


class OnePart(io.FileIO):
    def write(self, data):
        if len(data) > 1 << 20:
            raise BufferError("more than one part")
        return super().write(data)


class Parts(FileSystem):
    @contextmanager
    def create_stream(self, path, mode):
        with OnePart(path, mode) as stream:
            yield stream


class Writer(FileSystemWriter):
    def __init__(self, path):
        super().__init__(path)
        self.fs = Parts()


backend = Backend(name="small-buffer", writer=Writer, reader=FileSystemReader)
