"""Find out what a server does before any backend is judged on it."""

from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from conformance.media.s3.bucket import Bucket


def probe(bucket: Bucket, prefix: str) -> dict[str, str]:
    """Raise if the server lacks something that checks rely on; else say what was found."""
    s3, name = bucket.s3, bucket.name
    one, two = ({"Bucket": name, "Key": f"{prefix}/{key}"} for key in ("a b?", "é"))
    upload: dict[str, Any] = {}

    def read(**options: str) -> bytes:
        return bytes(s3.get_object(**options)["Body"].read())

    def overwrite() -> bool:
        for body in (b"old", b"0123456789"):
            s3.put_object(**one, Body=body)
        return read(**one) == b"0123456789"

    def multipart() -> bool:
        upload.update(two, UploadId=s3.create_multipart_upload(**two)["UploadId"])
        sent = s3.upload_part(**upload, PartNumber=1, Body=b"part")
        hidden = len(bucket.listing(prefix)) == 1
        upload["MultipartUpload"] = {"Parts": [{"PartNumber": 1, "ETag": sent["ETag"]}]}
        s3.complete_multipart_upload(**upload)
        return hidden and read(**two) == b"part"

    def pages() -> bool:
        paginator = s3.get_paginator("list_objects_v2")
        found = paginator.paginate(Bucket=name, Prefix=f"{prefix}/", MaxKeys=1)
        return [entry["Key"] for page in found for entry in page.get("Contents", ())] == [
            one["Key"],
            two["Key"],
        ]

    def copy() -> bool:
        s3.copy_object(**two, CopySource=one)
        return read(**two) == b"0123456789"

    relied_on: dict[str, Callable[[], bool]] = {
        "read-after-write": overwrite,
        "ranges": lambda: read(**one, Range="bytes=2-4") == b"234",
        "multipart": multipart,
        "listing-pages": pages,
        "copy": copy,
    }
    for behaviour, works in relied_on.items():
        if not _answers(works):
            raise RuntimeError(f"it fails the probe for {behaviour}, which the checks rely on")
    lenient: dict[str, Callable[[], object]] = {
        "accepts an inverted range": lambda: read(**one, Range="bytes=4-2") or True,
        "accepts // in a key": lambda: s3.put_object(Bucket=name, Key=f"{prefix}/a//b"),
    }
    quirks = [quirk for quirk, accepted in lenient.items() if _answers(accepted)]
    bucket.clear(prefix)
    if bucket.listing(prefix):
        raise RuntimeError("it fails the probe for delete, which the checks rely on")
    return {"s3_probe": ", ".join([*relied_on, "delete"]), "s3_quirks": "; ".join(quirks) or "none"}


def _answers(attempt: Callable[[], object]) -> bool:
    try:
        return bool(attempt())
    except ClientError:
        return False
