"""S3 requests as the proxy sees them."""

import html
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

from conformance.media.operations import Effect, Operation


@dataclass(frozen=True)
class Request:
    operation: str
    bucket: str
    keys: tuple[str, ...]  # several for DeleteObjects; the prefix for a listing
    writes: bool
    upload_id: str = ""
    part: int | None = None

    def as_operation(self) -> Operation:
        tidies = self.operation.startswith(("Delete", "Abort", "CreateBucket"))
        effect = Effect.TIDIES if tidies else Effect.STORES if self.writes else Effect.READS
        return Operation(
            self.operation, effect, tuple(f"s3://{self.bucket}/{k}" for k in self.keys)
        )


def parse(method: str, target: str, copies: bool, body: bytes) -> Request:
    path, _, query_text = target.partition("?")
    query = {name: each[0] for name, each in parse_qs(query_text, keep_blank_values=True).items()}
    bucket, _, key = unquote(path).removeprefix("/").partition("/")
    keys: tuple[str, ...] = (key,)
    upload_id = query.get("uploadId", "")
    if not key:
        operation = {"GET": "ListObjects", "HEAD": "HeadBucket"}.get(method, "ChangeBucket")
        keys = (query.get("prefix", "") if operation == "ListObjects" else "",)
        if method == "PUT" and query.keys() <= {"x-id"}:
            operation = "CreateBucket"
        elif method == "POST" and "delete" in query:
            found = re.findall(r"<Key>(.*?)</Key>", body.decode(errors="replace"), re.DOTALL)
            operation, keys = "DeleteObjects", tuple(map(html.unescape, found))
    elif "uploads" in query:
        operation = "CreateMultipartUpload"
    elif upload_id:
        operation = {
            "PUT": "UploadPartCopy" if copies else "UploadPart",
            "POST": "CompleteMultipartUpload",
            "DELETE": "AbortMultipartUpload",
        }.get(method, "ListParts")
    else:
        operation = "CopyObject" if copies else f"{method.capitalize()}Object"
    number = query.get("partNumber", "")
    part = (int(number) if number.isdecimal() else 0) if "UploadPart" in operation else None
    return Request(operation, bucket, keys, method not in ("GET", "HEAD"), upload_id, part)
