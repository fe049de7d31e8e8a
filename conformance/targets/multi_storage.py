"""NVIDIA's Multi-Storage Client, with its implicit profile for s3:// URLs."""

from multistorageclient.contrib.torch.filesystem import (
    MultiStorageFileSystemReader,
    MultiStorageFileSystemWriter,
)

from conformance.adapter import Backend
from conformance.targets.importing import Factory

backend = Backend(
    name="multi-storage-client",
    medium="s3",
    writer=Factory(MultiStorageFileSystemWriter),
    reader=Factory(MultiStorageFileSystemReader),
)
