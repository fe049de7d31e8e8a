"""The S3 servers that `--s3-server` can name."""

import logging
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

from conformance import scratch
from conformance.errors import UsageError
from conformance.findings import describe
from conformance.media.s3.endpoint import DUMMY_KEY, DUMMY_SECRET, Endpoint
from conformance.media.s3.own_store import borrow
from conformance.process import daemons, linux

MINIO_IMAGE = "quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z"
_BUCKET = "dcp-conformance"
_READY_SECONDS = 60
_MINIO_SETTINGS = {
    "MINIO_ROOT_USER": DUMMY_KEY,
    "MINIO_ROOT_PASSWORD": DUMMY_SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


def start(server: str, home: str, prefix: str, stack: ExitStack) -> Endpoint:
    if "://" in server:
        return borrow(server, prefix)
    launch = {"moto": _moto, "minio": _minio, "minio-container": _minio_container}[server]
    url, version = launch(home, stack)
    return Endpoint(url, _BUCKET, prefix, facts={"s3_server": version})


def _moto(home: str, stack: ExitStack) -> tuple[str, str]:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    tempfile.tempdir = home
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}", f"moto {metadata.version('moto')}"


def _minio(home: str, stack: ExitStack) -> tuple[str, str]:
    made = scratch.make(home)
    folder = Path(made.path)
    stack.callback(made.remove)
    stack.callback(daemons.kill_descendants)
    for _ in range(3):  # another process may take the port first
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                ["minio", "server", "--quiet", "--address", address, "data"],
                cwd=folder,
                env={**os.environ, **_MINIO_SETTINGS, "HOME": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=linux.die_with_parent,
            )
        if becomes_ready(f"http://{address}", lambda: process.poll() is None):  # noqa: B023
            told = subprocess.run(["minio", "--version"], capture_output=True, timeout=30)
            return f"http://{address}", _minio_version(told.stdout)
    raise RuntimeError((folder / "log").read_text(errors="replace")[-500:] or "minio ended")


def _minio_container(home: str, stack: ExitStack) -> tuple[str, str]:
    try:
        from testcontainers.core.container import DockerContainer
    except ImportError:
        raise UsageError(
            "--s3-server minio-container needs testcontainers: `pip install '.[container]'` in a"
            " checkout of dcp-conformance."
        ) from None
    image = os.environ.get("MINIO_IMAGE") or MINIO_IMAGE
    try:
        container = DockerContainer(image).with_command("server /data")
        # with_bind_ports() takes no address, and would open the server to the network.
        container.ports["9000"] = ("127.0.0.1", None)
        for key, value in _MINIO_SETTINGS.items():
            container.with_env(key, value)
        stack.callback(_remove, container.stop)
        container.start()
    except Exception as error:
        raise RuntimeError(
            f"Docker could not run {image}: {describe(error)}. Start a Docker engine, choose"
            " another image with MINIO_IMAGE, or use --s3-server minio."
        ) from None
    host = container.get_container_host_ip().replace("localhost", "127.0.0.1")
    url = f"http://{host}:{container.get_exposed_port(9000)}"
    if not becomes_ready(url, lambda: True):
        raise RuntimeError(f"{image} did not answer at {url}")
    return url, f"{_minio_version(container.exec(['minio', '--version']).output)} in {image}"


def _remove(stop: Callable[[], object]) -> None:
    with suppress(Exception):  # it may never have started
        stop()


def _minio_version(output: bytes) -> str:
    found = re.search(rb"version (\S+)", output)
    return f"minio {found[1].decode()}" if found else "minio"


def becomes_ready(url: str, alive: Callable[[], bool]) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _READY_SECONDS
    while alive() and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"{url}/minio/health/cluster", timeout=5):
            return True
        time.sleep(0.05)
    return False
