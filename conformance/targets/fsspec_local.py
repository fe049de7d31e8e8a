"""torch's FsspecWriter and FsspecReader on local disk."""

from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from conformance.adapter import Backend
from conformance.targets.importing import Factory

backend = Backend(
    name="fsspec",
    writer=Factory(FsspecWriter),
    reader=Factory(FsspecReader),
)
