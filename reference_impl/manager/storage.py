"""The storage classes, under the import path of release 0.1."""

from reference_impl.stores import FsspecStorage, LocalStorage, S3Storage, Storage, storage_for
from reference_impl.stores.base import Listing

__all__ = ["FsspecStorage", "Listing", "LocalStorage", "S3Storage", "Storage", "storage_for"]
