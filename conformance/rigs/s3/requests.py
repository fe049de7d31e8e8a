"""S3 requests as the proxy sees them, and the faults that can befall one."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from urllib.parse import parse_qs, unquote

from conformance.rigs.snapshots import without_tokens

ACTIONS = {
    "403": "was denied (403) from then on",
    "500": "got one 500 InternalError",
    "503": "got one 503 SlowDown",
    "reset": "had its connection reset once",
    "lost-response": "was applied, but its response was lost",
    "200-error": "got one 200 with an error in its body",
    "truncated": "got one body that broke off halfway",
    "die-before": "was sent but not applied",
    "die-after": "was applied",
    "delay": "was held",
}


@dataclass(frozen=True)
class Request:
    operation: str
    bucket: str
    keys: tuple[str, ...]  # several for DeleteObjects; the prefix for a listing
    writes: bool
    upload_id: str = ""
    status: int = 0  # the server's answer; 0 if the request never reached it
    size: int = 0  # of the answer's body
    target: str = ""

    def subject(self, prefix: str) -> str:
        """What it is about, in words that are the same for each save to any location."""
        key = self.keys[0] if self.keys else ""
        return without_tokens(key[len(prefix) :].lstrip("/")) if key.startswith(prefix) else ""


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
    return Request(operation, bucket, keys, method not in ("GET", "HEAD"), upload_id, target=target)


@dataclass(frozen=True)
class Fault:
    """`action` befalls the `nth` request of `operation` about `subject`, under `prefix`."""

    action: str
    operation: str = ""
    subject: str | None = None  # None: about anything
    nth: int = 1
    nth_of_operation: int = 1
    prefix: str = ""
    seconds: float = 0.0

    def __str__(self) -> str:
        again = f" (number {self.nth})" if self.nth > 1 else ""
        return f"{self.operation} {self.subject or ''}".strip() + f"{again} {ACTIONS[self.action]}"

    def matches(self, request: Request) -> bool:
        about = self.subject is None or self.subject == request.subject(self.prefix)
        return request.operation == self.operation and about

    def by_position(self) -> "Fault":
        """For a backend whose keys differ from save to save in a way that cannot be masked."""
        return replace(self, subject=None, nth=self.nth_of_operation)


def aims(requests: Sequence[Request], prefix: str) -> Iterator[tuple[Request, Fault]]:
    """For each request of a clean run, a fault that finds it again in any order of threads."""
    seen: Counter[object] = Counter()
    for request in requests:
        operation, subject = request.operation, request.subject(prefix)
        seen.update([operation, (operation, subject)])
        yield request, Fault("403", operation, subject, seen[operation, subject], seen[operation])


def open_uploads(requests: Sequence[Request]) -> dict[str, str]:
    """Upload id to key, for multipart uploads that were started and never ended."""
    uploads = {}
    for request in requests:
        if request.operation == "CreateMultipartUpload" and request.status == 200:
            uploads[request.upload_id] = request.keys[0]
        elif request.operation.endswith("MultipartUpload") and request.status in (200, 204):
            uploads.pop(request.upload_id, None)
    return uploads
