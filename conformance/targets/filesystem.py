"""torch's FileSystemWriter and FileSystemReader."""

from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter

from conformance.adapter import Backend
from conformance.targets.importing import Factory

single = Backend(
    name="filesystem",
    writer=Factory(FileSystemWriter),
    reader=Factory(FileSystemReader),
)
threads = Backend(
    name="filesystem-threads",
    writer=Factory(FileSystemWriter, {"thread_count": 2}),
    reader=Factory(FileSystemReader),
)
