"""A MinIO that stands for the user's own store: other keys, and data that is not ours."""

import os
import socket
import subprocess
from contextlib import contextmanager

from conformance.media.s3 import servers
from conformance.media.s3.endpoint import Endpoint

KEYS = {"AWS_ACCESS_KEY_ID": "a-users-own-key", "AWS_SECRET_ACCESS_KEY": "a-users-own-secret"}


@contextmanager
def users_store(folder, host="127.0.0.1"):
    with socket.create_server((host, 0)) as free:
        address = f"{host}:{free.getsockname()[1]}"
    key, secret = KEYS.values()
    env = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off"}
    env |= {"MINIO_BROWSER": "off", "HOME": str(folder), "PATH": os.environ["PATH"]}
    command = ["minio", "server", "--quiet", "--address", address, str(folder / "data")]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as minio:
        try:
            assert servers.becomes_ready(f"http://{address}", lambda: minio.poll() is None)
            store = Endpoint(f"http://{address}", "theirs", "", keys=(key, secret, None))
            store.client().create_bucket(Bucket=store.bucket)
            store.client().put_object(Bucket=store.bucket, Key="team/precious", Body=b"kept")
            yield store
        finally:
            minio.kill()
