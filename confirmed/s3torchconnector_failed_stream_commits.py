"""A failed save's stream is committed when it is collected, over a later good save."""

import gc
import os
import threading
from typing import Any

import boto3
import torch
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from werkzeug.serving import make_server

TARGETS = ["s3torchconnector"]
CHECKS = ["crash.retry-survives-cleanup"]
URL = "s3://bucket/run"


def start_s3() -> None:
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


class FailsAtB(dcp.DefaultSavePlanner):
    def resolve_data(self, item: dcp.WriteItem) -> Any:
        if item.index.fqn == "b":
            raise MemoryError
        return super().resolve_data(item)


if __name__ == "__main__":
    start_s3()
    state, error = {"a": torch.ones(4), "b": torch.ones(4)}, None
    try:
        dcp.save(state, storage_writer=S3StorageWriter("us-east-1", URL), planner=FailsAtB())
    except dcp.CheckpointException:
        dcp.save(state, storage_writer=S3StorageWriter("us-east-1", URL))
        dcp.load(state, storage_reader=S3StorageReader("us-east-1", URL))
    gc.collect()
    try:
        dcp.load(state, storage_reader=S3StorageReader("us-east-1", URL))
    except dcp.CheckpointException as failure:
        error = failure.failures[0][0]
    assert error is None, f"FAULT: the retry loaded, but after a collection it raises {error!r}"
