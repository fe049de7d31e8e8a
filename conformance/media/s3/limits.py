"""What AWS documents that it refuses, whatever the server behind the proxy would accept."""

import base64
import hashlib
import io
import re
from collections.abc import Callable, Mapping

import anycrc

from conformance.media.s3.requests import Request
from conformance.media.s3.upstream import Message, read_chunks

_LONGEST_KEY, _MOST_DELETED, _MOST_METADATA, _MOST_PARTS = 1024, 1000, 2048, 10_000
_SMALLEST_PART, _LARGEST_PART = 5 << 20, 5 << 30
_USER = "x-amz-meta-"


def _crc(name: str, size: int) -> Callable[[bytes], bytes]:
    model = anycrc.Model(name)
    return lambda data: int(model.calc(data)).to_bytes(size, "big")


_DIGESTS: dict[str, Callable[[bytes], bytes]] = {
    "content-md5": lambda data: hashlib.md5(data, usedforsecurity=False).digest(),
    "x-amz-checksum-crc32": _crc("CRC32", 4),
    "x-amz-checksum-crc32c": _crc("CRC32C", 4),
    "x-amz-checksum-crc64nvme": _crc("CRC64-NVME", 8),
    "x-amz-checksum-sha1": lambda data: hashlib.sha1(data, usedforsecurity=False).digest(),
    "x-amz-checksum-sha256": lambda data: hashlib.sha256(data).digest(),
}


def payload(message: Message) -> tuple[bytes, dict[str, str]]:
    """What would be stored, and the headers and trailers by their names in lower case."""
    body, trailers = message.body, dict[str, str]()
    if message.header("x-amz-content-sha256").startswith("STREAMING-"):
        body, trailers = read_chunks(io.BytesIO(body))
    return body, {name.lower(): value for name, value in {**message.headers, **trailers}.items()}


def refusal(request: Request, message: Message, parts: Mapping[int, int]) -> str:
    """The code of AWS's answer 400, if any. `parts` has the sizes that this upload has so far."""
    body, headers = payload(message)
    user = "".join(k.removeprefix(_USER) + v for k, v in headers.items() if k.startswith(_USER))
    listed = []
    if completes := request.operation == "CompleteMultipartUpload":
        listed = list(map(int, re.findall(rb"<PartNumber>(\d+)</PartNumber>", body)))
    deletes, signed = request.operation == "DeleteObjects", headers.get("x-amz-content-sha256", "")
    sums = [] if completes or not request.writes else _DIGESTS.keys() & headers.keys()
    broken = {
        "KeyTooLongError": not deletes and len(request.keys[0].encode()) > _LONGEST_KEY,
        "MalformedXML": deletes and not 0 < len(request.keys) <= _MOST_DELETED,
        "MetadataTooLarge": len(user) > _MOST_METADATA,  # headers are read byte for byte
        "InvalidArgument": request.part is not None and not 0 < request.part <= _MOST_PARTS,
        "EntityTooLarge": len(body) > _LARGEST_PART,
        "InvalidPartOrder": listed != sorted(set(listed)),
        "EntityTooSmall": any(parts.get(n, _SMALLEST_PART) < _SMALLEST_PART for n in listed[:-1]),
        "BadDigest": any(base64.b64encode(_DIGESTS[k](body)).decode() != headers[k] for k in sums),
        "XAmzContentSHA256Mismatch": len(signed) == 64
        and signed != hashlib.sha256(body).hexdigest(),
    }
    return next((code for code, is_broken in broken.items() if is_broken), "")
