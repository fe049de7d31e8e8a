"""A prefix in an S3 bucket, through boto3."""

import functools
import os
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from reference_impl.stores.base import Listing, Store

_PART_BYTES = 8 << 20
_PARTS_PER_DOUBLING = 900  # S3 allows 10,000 parts; growing parts lift the size limit that sets
_DELETE_BATCH = 1000
_creating_client = threading.Lock()


def client(endpoint_url: str | None = None) -> Any:
    """A shared client. It is never carried over a fork or a change of AWS settings."""
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    with _creating_client:
        return _client(endpoint_url, os.getpid(), settings)


@functools.lru_cache(maxsize=8)
def _client(endpoint_url: str | None, *_cache_key: object) -> Any:
    return boto3.client("s3", endpoint_url=endpoint_url)


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key, which has no trailing slash. Nothing is unquoted or expanded."""
    bucket, _, key = url.removeprefix("s3://").rstrip("/").partition("/")
    if not bucket or (key and {"", ".", ".."} & set(key.split("/"))):
        raise ValueError(f"{url!r} needs a bucket, and no empty, '.' or '..' path segment")
    return bucket, key


def error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class S3Store(Store):
    def __init__(self, url: str, endpoint_url: str | None = None) -> None:
        self.bucket, key = split_url(url)
        self.prefix = f"{key}/" if key else ""
        self.endpoint_url = endpoint_url

    @functools.cached_property
    def s3(self) -> Any:
        return client(self.endpoint_url)

    @contextmanager
    def create(self, name: str) -> Iterator["Upload"]:
        upload = Upload(self.s3, self.bucket, self.prefix + name)
        try:
            yield upload
            upload.complete()
        except BaseException:
            upload.abort()
            raise

    def publish(self, name: str, data: bytes) -> None:
        self.s3.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=data)

    def read(self, name: str) -> bytes:
        with closing(self._get(name)) as body:
            return bytes(body.read())

    @contextmanager
    def read_range(self, name: str, offset: int, length: int) -> Iterator["_Download"]:
        with closing(self._get(name, Range=f"bytes={offset}-{offset + length - 1}")) as body:
            yield _Download(body)

    def listing(self) -> Listing:
        folders, files = self._list(Delimiter="/")
        return Listing([name[:-1] for name in folders], [name for name in files if name])

    def descendants(self) -> list[str]:
        """Every key under the prefix, at any depth, with folder markers."""
        return list(self._list()[1])

    def sizes(self) -> dict[str, int]:
        return self._list(Delimiter="/")[1]

    def delete(self, names: Iterable[str]) -> None:
        keys = [{"Key": self.prefix + name} for name in names]
        for start in range(0, len(keys), _DELETE_BATCH):
            batch = {"Objects": keys[start : start + _DELETE_BATCH], "Quiet": True}
            if errors := self.s3.delete_objects(Bucket=self.bucket, Delete=batch).get("Errors"):
                raise OSError(f"S3 refused to delete {len(errors)} objects, such as {errors[0]}")

    def delete_all(self, first: Collection[str]) -> None:
        names = self.descendants()
        early = {name for name in names if name.rpartition("/")[2] in first}
        self.delete(sorted(early))
        self.delete(name for name in names if name not in early)

    def is_empty(self) -> bool:
        """A page may hold nothing, and yet be followed by others."""
        paginator = self.s3.get_paginator("list_objects_v2")
        pages = paginator.paginate(
            Bucket=self.bucket, Prefix=self.prefix, PaginationConfig={"PageSize": 1}
        )
        return not any(page.get("Contents") for page in pages)

    def _list(self, **options: str) -> tuple[list[str], dict[str, int]]:
        files: dict[str, int] = {}
        folders, skip = [], len(self.prefix)
        paginator = self.s3.get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self.bucket, Prefix=self.prefix, **options):
            folders += [entry["Prefix"][skip:] for entry in page.get("CommonPrefixes", ())]
            files |= {entry["Key"][skip:]: entry["Size"] for entry in page.get("Contents", ())}
        return folders, files

    def _get(self, name: str, **options: str) -> Any:
        key = self.prefix + name
        try:
            return self.s3.get_object(Bucket=self.bucket, Key=key, **options)["Body"]
        except ClientError as error:
            if error_code(error) == "NoSuchKey":
                raise FileNotFoundError(f"s3://{self.bucket}/{key} does not exist") from error
            raise


class _Download:
    def __init__(self, body: Any) -> None:
        self._body = body

    def readinto(self, buffer: memoryview, /) -> int:
        chunk = self._body.read(min(len(buffer), _PART_BYTES))
        buffer[: len(chunk)] = chunk
        return len(chunk)


class Upload:
    """One object, sent in parts if it is large. Only `complete` makes it visible."""

    def __init__(self, s3: Any, bucket: str, key: str) -> None:
        self._s3 = s3
        self._object = {"Bucket": bucket, "Key": key}
        self._upload: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._pending = bytearray()
        self._token = uuid.uuid4().hex  # tells this upload's object from an older one

    def write(self, data: bytes | memoryview, /) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            room = (_PART_BYTES << len(self._parts) // _PARTS_PER_DOUBLING) - len(self._pending)
            if room == 0:
                self._send_part()
                continue
            self._pending += rest[:room]
            rest = rest[room:]
        return size

    def complete(self) -> None:
        if not self._upload:
            self._s3.put_object(**self._object, Body=bytes(self._pending))
            return
        self._send_part()
        try:
            self._s3.complete_multipart_upload(
                **self._upload, MultipartUpload={"Parts": self._parts}
            )
        except ClientError as error:
            # If the first answer was lost, the retry finds the upload already completed.
            if error_code(error) != "NoSuchUpload" or not self._is_stored():
                raise

    def abort(self) -> None:
        if self._upload:
            with suppress(BotoCoreError, ClientError):
                self._s3.abort_multipart_upload(**self._upload)

    def _is_stored(self) -> bool:
        return self._token in self._s3.head_object(**self._object)["Metadata"].values()

    def _send_part(self) -> None:
        if not self._upload:
            started = self._s3.create_multipart_upload(
                **self._object, Metadata={"upload": self._token}
            )
            self._upload = {**self._object, "UploadId": started["UploadId"]}
        number = len(self._parts) + 1
        sent = self._s3.upload_part(**self._upload, PartNumber=number, Body=bytes(self._pending))
        self._parts.append({"PartNumber": number, "ETag": sent["ETag"]})
        self._pending.clear()
