"""The location is taken for a glob: saving twice to `run?` destroys `run1`."""

import contextlib
import functools
import os
import re
import threading
from http.server import HTTPServer
from urllib.parse import unquote

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

TARGETS = ["fsspec-gcs"]
CHECKS = ["protocol.odd-locations"]
URL = "gs://bucket"


class Handler(RequestHandler):
    def do_POST(self) -> None:
        """The emulator lacks `moveTo`."""
        if move := re.fullmatch(r"(.*/o/([^/]+))/moveTo(/o/.*)", self.path):
            self.path = f"{move[1]}/copyTo/b/bucket{move[3]}"
        super().do_POST()
        if move and unquote(move[2]) in self.storage.objects.get("bucket", ()):
            self.storage.delete_file("bucket", unquote(move[2]))


def start_gcs() -> None:
    create_bucket("bucket", storage := Storage(use_memory_fs=True))
    server = HTTPServer(("127.0.0.1", 0), functools.partial(Handler, storage))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1")
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    fsspec.config.conf["gs"] = {"endpoint_url": endpoint, "token": "anon", "project": "test"}


if __name__ == "__main__":
    start_gcs()
    for name, value in ("run1", 1.0), ("run?", 2.0), ("run?", 3.0):
        writer = FsspecWriter(f"{URL}/{name}", sync_files=False)
        with contextlib.suppress(dcp.CheckpointException):  # it may refuse the name
            dcp.save({"weight": torch.tensor(value)}, storage_writer=writer)
    left = writer.fs.fs.find(f"{URL}/run1")
    assert "bucket/run1/.metadata" in left, f"FAULT: saves to run? left only {left} of run1"
