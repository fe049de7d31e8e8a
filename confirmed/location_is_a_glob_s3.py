"""The location is taken for a glob: saving twice to `run?` destroys `run1`."""

import contextlib
import os
import threading

import boto3
import torch
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from werkzeug.serving import make_server

TARGETS = ["fsspec-s3"]
CHECKS = ["s3.odd-names"]
URL = "s3://bucket"


def start_s3() -> None:
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


if __name__ == "__main__":
    start_s3()
    for name, value in ("run1", 1.0), ("run?", 2.0), ("run?", 3.0):
        writer = FsspecWriter(f"{URL}/{name}", sync_files=False)
        with contextlib.suppress(dcp.CheckpointException):  # it may refuse the name
            dcp.save({"weight": torch.tensor(value)}, storage_writer=writer)
    left = writer.fs.fs.find(f"{URL}/run1")
    assert "bucket/run1/.metadata" in left, f"FAULT: saves to run? left only {left} of run1"
