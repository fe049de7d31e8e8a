"""An overwrite that stops before `finish` leaves new data under the old metadata, and tensors load
under each other's names.
"""

import multiprocessing
import os
import signal
import sys
import threading
from typing import Any

import boto3
import torch
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from werkzeug.serving import make_server

TARGETS = ["fsspec-s3", "s3torchconnector", "multi-storage-client"]
CHECKS = ["crash.overwrite-is-atomic", "crash.failed-overwrite-keeps-old"]
URL = "s3://bucket/run"
OLD, NEW = {"a": 1.0, "b": 2.0}, {"b": 20.0, "a": 10.0}


def tensors(values: dict[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value) for key, value in values.items()}


def start_s3() -> None:
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


def pair(label: str, url: str) -> tuple[Any, Any]:
    if label == "s3torchconnector":
        from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

        return S3StorageWriter("us-east-1", url), S3StorageReader("us-east-1", url)
    if label == "multi-storage-client":
        from multistorageclient.contrib.torch import filesystem as msc

        return msc.MultiStorageFileSystemWriter(url), msc.MultiStorageFileSystemReader(url)
    return FsspecWriter(url, sync_files=False), FsspecReader(url)


def save_twice(label: str) -> None:
    dcp.save(tensors(OLD), storage_writer=pair(label, URL)[0])
    writer = pair(label, URL)[0]
    writer.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save(tensors(NEW), storage_writer=writer)


if __name__ == "__main__":
    label = sys.argv[1] if len(sys.argv) > 1 else TARGETS[0]
    start_s3()
    job = multiprocessing.get_context("fork").Process(target=save_twice, args=[label])
    job.start()
    job.join(60)
    job.kill()
    assert job.exitcode == -signal.SIGKILL, "the job did not get as far as the kill"
    dcp.load(state := tensors({"a": 0.0, "b": 0.0}), storage_reader=pair(label, URL)[1])
    loaded = {key: tensor.item() for key, tensor in state.items()}
    assert loaded in (OLD, NEW), f"FAULT: {NEW} was saved over {OLD}, and {loaded} loaded"
