"""A flipped bit in a tensor loads without an error."""

import functools
import os
import re
import sys
import threading
from http.server import HTTPServer
from urllib.parse import unquote

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["fsspec-gcs"]
CHECKS = ["crash.corruption-is-detected"]
URL = "gs://bucket/run"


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
    saved, loaded = torch.arange(1000.0), torch.zeros(1000)
    dcp.save({"weight": saved}, storage_writer=FsspecWriter(URL, sync_files=False))
    fs = fsspec.filesystem("gs")
    data = bytearray(fs.cat_file(f"{URL}/__0_0.distcp"))
    data[data.index(saved.numpy().tobytes()) + 2000] ^= 1
    fs.pipe_file(f"{URL}/__0_0.distcp", bytes(data))
    try:
        dcp.load({"weight": loaded}, storage_reader=FsspecReader(URL))
    except dcp.CheckpointException:
        sys.exit()  # an error is the right answer
    assert torch.equal(loaded, saved), f"FAULT: 500.0 loaded as {loaded[500]}, with no error"
