"""Without collectives all ranks write one file, and a rank loads another's data."""

import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable

import boto3
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from werkzeug.serving import make_server

TARGETS = ["s3torchconnector"]
CHECKS = ["distributed.uncoordinated-saves"]


def start_s3() -> None:
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


def on_two_ranks(work: Callable[[int, str], None], folder: str) -> list[int | None]:
    def main(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
        work(rank, folder)

    with tempfile.TemporaryDirectory() as store:
        ranks = [multiprocessing.get_context("fork").Process(target=main, args=[n]) for n in (0, 1)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(60)
            each.kill()
    return [each.exitcode for each in ranks]


def save_and_load(rank: int, url: str) -> None:
    state, writer = {"rank": torch.tensor([rank])}, S3StorageWriter("us-east-1", url)
    dcp.save(state, storage_writer=writer, use_collectives=False)
    dist.barrier()
    dcp.load(state, storage_reader=S3StorageReader("us-east-1", url))
    sys.exit(10 + state["rank"].item())


if __name__ == "__main__":
    start_s3()
    codes = on_two_ranks(save_and_load, "s3://bucket/run")
    assert set(codes) <= {10, 11}, "a rank failed"
    assert codes == [10, 11], f"FAULT: ranks 0 and 1 loaded the data of {[c - 10 for c in codes]}"
