"""A DCP storage backend and a CheckpointManager that hold every guarantee of the suite."""

from reference_impl.layout import CorruptCheckpointError
from reference_impl.manager.config import Config
from reference_impl.manager.core import CheckpointManager
from reference_impl.manager.failures import ResumeError
from reference_impl.manager.resume import Resumed
from reference_impl.reader import ReferenceReader
from reference_impl.stores import FsspecStorage, LocalStorage, S3Storage, Storage
from reference_impl.stores.base import Listing
from reference_impl.writer import ReferenceWriter

__all__ = [
    "CheckpointManager",
    "Config",
    "CorruptCheckpointError",
    "FsspecStorage",
    "Listing",
    "LocalStorage",
    "ReferenceReader",
    "ReferenceWriter",
    "ResumeError",
    "Resumed",
    "S3Storage",
    "Storage",
]
