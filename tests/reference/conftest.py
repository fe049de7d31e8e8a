import builtins
import functools
import io
import logging
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from reference_impl import ReferenceWriter
from tests.reference.backends import DEADLINE, Valve
from tests.reference.launcher import Launcher
from tests.reference.places import LOCAL_AND_S3, FsspecFiles, Place, S3Files, local_place


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs MinIO or torchrun, or repeats a long sweep")


@functools.cache
def inspector(endpoint):
    """A client of the tests' own. boto3's default session would keep the dummy keys."""
    return boto3.Session().client("s3", endpoint_url=endpoint)


def use_s3(monkeypatch, endpoint):
    """Point every client at `endpoint`, and make a bucket there."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "dummy-key",
        "SECRET_ACCESS_KEY": "dummy-secret",
        "REGION": "us-east-1",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "MAX_ATTEMPTS": "2",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3 = inspector(endpoint)
    bucket = f"remote-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=bucket)
    return S3Files(s3, bucket, "run")


@pytest.fixture(scope="session")
def moto_url():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(scope="module")
def minio_url(tmp_path_factory):
    if shutil.which("minio") is None:
        pytest.skip("minio is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    home = tmp_path_factory.mktemp("minio")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": "dummy-key",
        "MINIO_ROOT_PASSWORD": "dummy-secret",
    }
    command = ["minio", "server", "--quiet", "--address", address, str(home / "data")]
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        deadline = time.monotonic() + DEADLINE
        while True:
            try:
                direct.open(f"http://{address}/minio/health/cluster", timeout=5).close()
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline, "no MinIO"
                time.sleep(0.1)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait(DEADLINE)
        shutil.rmtree(home)


@pytest.fixture
def moto(monkeypatch, moto_url):
    return use_s3(monkeypatch, moto_url)


@pytest.fixture
def minio(monkeypatch, minio_url):
    return use_s3(monkeypatch, minio_url)


@pytest.fixture
def off_disk(monkeypatch):
    """Fails the test if a remote location reaches the file system, even for a mere look."""
    seen = []

    def watch(function):
        def watched(path=".", *args, **kwargs):
            if "remote-" in str(path) or "step-" in str(path):
                seen.append((function.__name__, path))
            return function(path, *args, **kwargs)

        return watched

    for name in "stat", "lstat", "open", "scandir", "listdir", "mkdir", "unlink", "rmdir", "rename":
        monkeypatch.setattr(os, name, watch(getattr(os, name)))
    for module in builtins, io:
        monkeypatch.setattr(module, "open", watch(module.open))
    yield seen
    assert not seen


@pytest.fixture(params=["dcp", "native"])
def disk(request, tmp_path):
    if request.param == "native":
        pytest.importorskip("torch_checkpointing")
    return local_place(request.param, tmp_path / "run")


@pytest.fixture(params=["dcp-local", "dcp-memory", "native-local"])
def place(request, tmp_path):
    yield from make_place(request, tmp_path)


@pytest.fixture(params=LOCAL_AND_S3)
def stored(request, tmp_path):
    """A place that other processes can reach too."""
    yield from make_place(request, tmp_path)


@pytest.fixture(scope="package")
def launcher():
    with Launcher() as running:
        yield running


def make_place(request, tmp_path):
    engine, medium = request.param.split("-")
    if engine == "native":
        pytest.importorskip("torch_checkpointing")
    if medium == "local":
        yield local_place(engine, tmp_path / "run")
    elif medium == "s3":
        files = request.getfixturevalue("moto")
        request.getfixturevalue("off_disk")
        yield Place(engine, f"s3://{files.bucket}/run", files)
    else:
        request.getfixturevalue("off_disk")
        fs, root = fsspec.filesystem("memory"), f"/remote-{uuid.uuid4().hex}"
        fs.mkdir(root)
        yield Place(engine, f"memory:/{root}/run", FsspecFiles(fs, f"{root}/run"))
        fs.rm(root, recursive=True)


@pytest.fixture
def valve(request, monkeypatch):
    """Sits in front of the data writes of the place's engine."""
    valve = Valve()
    place = request.getfixturevalue("stored" if "stored" in request.fixturenames else "place")
    if place.engine == "dcp":
        owner, name = ReferenceWriter, "write_data"
    else:
        from torch_checkpointing.storage.base_storage import Storage

        owner, name = Storage, "get_write_stream"
    original = getattr(owner, name)

    def gated(*args):
        valve.pass_through()
        return original(*args)

    monkeypatch.setattr(owner, name, gated)
    yield valve
    valve.opened.set()
