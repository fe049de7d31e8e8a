"""A flipped bit in a tensor loads without an error."""

import os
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
CHECKS = ["crash.corruption-is-detected"]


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


if __name__ == "__main__":
    start_s3()
    writer, reader = pair(sys.argv[1] if len(sys.argv) > 1 else TARGETS[0], "s3://bucket/run")
    saved, loaded = torch.arange(1000.0), torch.zeros(1000)
    dcp.save({"weight": saved}, storage_writer=writer)
    stored = boto3.resource("s3").Object("bucket", "run/__0_0.distcp")
    data = bytearray(stored.get()["Body"].read())
    data[data.index(saved.numpy().tobytes()) + 2000] ^= 1
    stored.put(Body=bytes(data))
    try:
        dcp.load({"weight": loaded}, storage_reader=reader)
    except dcp.CheckpointException:
        sys.exit()  # an error is the right answer
    assert torch.equal(loaded, saved), f"FAULT: 500.0 loaded as {loaded[500]}, with no error"
