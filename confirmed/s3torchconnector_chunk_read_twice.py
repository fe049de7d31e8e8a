"""The default reader raises if a plan reads one chunk twice, as a ShardedTensor with two local
shards does.
"""

import os
import threading
from typing import Any

import boto3
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from werkzeug.serving import make_server

TARGETS = ["s3torchconnector"]
CHECKS = ["protocol.chunk-read-twice"]


def start_s3() -> None:
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


def in_two_shards(tensor: torch.Tensor) -> Any:
    shards = [Shard.from_tensor_and_offsets(tensor[n : n + 2].clone(), [n], 0) for n in (0, 2)]
    return init_from_local_shards(shards, 4)


if __name__ == "__main__":
    start_s3()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    url, error = "s3://bucket/run", None
    dcp.save({"weight": torch.ones(4)}, storage_writer=S3StorageWriter("us-east-1", url))
    state = {"weight": in_two_shards(torch.zeros(4))}
    try:
        dcp.load(state, storage_reader=S3StorageReader("us-east-1", url))
    except dcp.CheckpointException as failure:
        error = failure.failures[0][0]
    assert error is None, f"FAULT: the load into two shards raised {error!r}"
