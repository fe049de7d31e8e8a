"""With the default `use_direct_io=True`, an unaligned write raises EINVAL on ext4.

The temporary folder must be on a file system that enforces the alignment of direct I/O. tmpfs does
not, so set TMPDIR if need be.
"""

import tempfile
from pathlib import Path

from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

TARGETS = ["native-local"]
CHECKS = ["storage.writes-any-size"]

if __name__ == "__main__":
    storage, error = LocalFileSystemStorageConfig().create_storage(), None
    with tempfile.TemporaryDirectory() as folder:
        try:
            storage.write(Path(folder, "file"), b"hello")
        except OSError as failure:
            error = failure
    assert error is None, f"FAULT: a write of five bytes raised {error!r}"
