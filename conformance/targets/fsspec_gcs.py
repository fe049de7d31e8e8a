"""torch's FsspecWriter and FsspecReader on Google Cloud Storage: gcsfs, on an emulator."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer
from threading import Thread
from typing import Any

# Before gcsfs is imported: no metadata server, no telemetry, and no gRPC beside the relay.
os.environ.update(
    NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
)

import gcsfs
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from conformance.adapter import Backend, Location

BUCKET = "dcp-conformance"


@contextmanager
def emulator() -> Iterator[tuple[str, int]]:
    """With a thread for each connection: its own server would let one client block the others."""
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    create_bucket(BUCKET, storage := Storage(use_memory_fs=True))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, storage)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield "127.0.0.1", server.server_port


def options(at: Location) -> dict[str, Any]:
    return {"endpoint_url": f"http://{at.host}:{at.port}", "token": "anon", "project": "test"}


def url(at: Location) -> str:
    return f"gs://{BUCKET}/{at.uri}"


backend = Backend(
    name="fsspec-gcs",
    medium="service",
    service=emulator,
    writer=lambda at: FsspecWriter(url(at), sync_files=False, **options(at)),
    reader=lambda at: FsspecReader(url(at), **options(at)),
    checkpoint_id=url,
    filesystem=lambda at: (gcsfs.GCSFileSystem(**options(at)), url(at)),
)
