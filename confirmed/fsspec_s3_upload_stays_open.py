"""After a part is refused, the multipart upload stays open."""

import contextlib
import gc
import os
import threading

import boto3
import flask
import torch
import torch.distributed.checkpoint as dcp
from moto.moto_server.werkzeug_app import create_backend_app
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from werkzeug.serving import make_server

TARGETS = ["fsspec-s3"]
CHECKS = ["s3.uploads-are-aborted"]


def start_s3() -> None:
    app = create_backend_app("s3")

    @app.before_request
    def refuse_parts() -> tuple[str, int] | None:
        if "partNumber" not in flask.request.args:
            return None
        flask.request.get_data()
        return "<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>", 403

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID="x", AWS_SECRET_ACCESS_KEY="x", AWS_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    boto3.client("s3").create_bucket(Bucket="bucket")


if __name__ == "__main__":
    start_s3()
    writer = FsspecWriter("s3://bucket/run", sync_files=False, default_block_size=5 * 2**20)
    with contextlib.suppress(dcp.CheckpointException):
        dcp.save({"weight": torch.ones(3 * 2**20)}, storage_writer=writer)
    gc.collect()
    uploads = boto3.client("s3").list_multipart_uploads(Bucket="bucket").get("Uploads", [])
    assert not uploads, f"FAULT: uploads of {[each['Key'] for each in uploads]} are still open"
