"""torch's FsspecWriter and FsspecReader on S3, through s3fs."""

import s3fs  # noqa: F401  (so that its absence is reported before any check)
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from conformance.adapter import Backend
from conformance.targets.importing import Factory

backend = Backend(
    name="fsspec-s3",
    medium="s3",
    # On S3, sync_files only calls os.sync(), which flushes every local disk of the machine.
    writer=Factory(FsspecWriter, {"sync_files": False}),
    reader=Factory(FsspecReader),
)
