"""An overwrite that stops before `finish` leaves new data under the old metadata, and tensors load
under each other's names.
"""

import functools
import multiprocessing
import os
import re
import signal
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
CHECKS = ["crash.overwrite-is-atomic", "crash.failed-overwrite-keeps-old"]
URL = "gs://bucket/run"
OLD, NEW = {"a": 1.0, "b": 2.0}, {"b": 20.0, "a": 10.0}


def tensors(values: dict[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value) for key, value in values.items()}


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


def save_twice() -> None:
    dcp.save(tensors(OLD), storage_writer=FsspecWriter(URL, sync_files=False))
    writer = FsspecWriter(URL, sync_files=False)
    writer.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save(tensors(NEW), storage_writer=writer)


if __name__ == "__main__":
    start_gcs()
    job = multiprocessing.get_context("fork").Process(target=save_twice)
    job.start()
    job.join(60)
    job.kill()
    assert job.exitcode == -signal.SIGKILL, "the job did not get as far as the kill"
    dcp.load(state := tensors({"a": 0.0, "b": 0.0}), storage_reader=FsspecReader(URL))
    loaded = {key: tensor.item() for key, tensor in state.items()}
    assert loaded in (OLD, NEW), f"FAULT: {NEW} was saved over {OLD}, and {loaded} loaded"
