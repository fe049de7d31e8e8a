import json
import os
import shutil
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest

from conformance.media.s3.endpoint import Endpoint
from conformance.media.s3.medium import S3
from conformance.process.gates import eventually
from tests.minio import KEYS, users_store

needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on PATH")
needs_docker = pytest.mark.skipif("MINIO_IMAGE" not in os.environ, reason="needs MINIO_IMAGE set")
SOME = ("--only", "s3.multipart-sizes", "--only", "s3.odd-names", "--only", "s3.listing-pages")


def statuses(folder):
    report = json.loads((folder / "out.json").read_text())
    return report["environment"], {check["status"] for check in report["checks"]}


@pytest.mark.slow
def test_a_server_that_cannot_start_is_an_error_and_no_fallback(cli, tmp_path):
    ran = cli("run", "reference-s3", "--s3-server", "minio", env={"PATH": str(tmp_path)})
    assert (ran.returncode, "`minio` program on PATH" in ran.stdout) == (2, True)
    pytest.importorskip("testcontainers")
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    ran = cli("run", "reference-s3", "--s3-server", "minio-container", env=no_engine)
    assert (ran.returncode, "Start a Docker engine" in ran.stdout) == (3, True), ran.stdout


def test_workers_get_no_ambient_aws_settings(cli):
    ambient = {"AWS_SESSION_TOKEN": "hush", "AWS_PROFILE": "hush", "AWS_SECRET_ACCESS_KEY": "hush"}
    ran = cli(
        "run", "tests.misbehaving:tells_environment", "--only", "roundtrip.subset", env=ambient
    )
    assert "dcp-conformance-secret" in ran.stdout
    assert "hush" not in ran.stdout


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with users_store(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


def contents(store):
    s3 = store.client()
    assert not s3.list_multipart_uploads(Bucket=store.bucket).get("Uploads")
    return [entry["Key"] for entry in s3.list_objects_v2(Bucket=store.bucket)["Contents"]]


@pytest.mark.slow
@needs_minio
@pytest.mark.parametrize("target", ["reference-s3", "s3torchconnector"])
def test_the_users_own_store_is_left_as_it_was_and_its_keys_stay_out(cli, tmp_path, store, target):
    if target != "reference-s3":
        pytest.importorskip(target)
    url = f"{store.url}/{store.bucket}/team"
    ran = cli(
        "run",
        target,
        "--s3-server",
        url,
        *SOME,
        "--report-dir",
        "out",
        "--json",
        "out.json",
        env=KEYS,
    )
    assert statuses(tmp_path)[1] == {"pass"}, ran.stdout
    assert contents(store) == ["team/precious"]
    written = ran.stdout + "".join(file.read_text() for file in (tmp_path / "out").iterdir())
    assert not any(key in written for key in KEYS.values())


@pytest.mark.slow
@needs_minio
def test_wrong_keys_or_a_wrong_bucket_are_named(cli, store):
    ran = cli("run", "reference-s3", "--s3-server", f"{store.url}/elsewhere", env=KEYS)
    assert (ran.returncode, "NoSuchBucket" in ran.stdout) == (2, True)
    wrong = KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    ran = cli("run", "reference-s3", "--s3-server", f"{store.url}/{store.bucket}", env=wrong)
    assert (ran.returncode, "SignatureDoesNotMatch" in ran.stdout) == (2, True)


@pytest.mark.slow
@needs_minio
def test_the_proxy_lets_nothing_be_written_outside_the_runs_prefix(store, tmp_path_factory):
    endpoint = Endpoint(store.url, store.bucket, "team/run", keys=store.keys, borrowed=True)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with ExitStack() as stack:
        medium = S3.open(endpoint, "runner", str(tmp_path_factory.mktemp("s") / "s"), stack)

        def status(method, key, body=b""):
            request = urllib.request.Request(
                f"{medium.root.endpoint_url}/{store.bucket}{key}", body, method=method
            )
            try:
                return direct.open(request, timeout=30).status
            except urllib.error.HTTPError as error:
                return error.code

        assert (status("PUT", "/team/run/a"), status("DELETE", "/team/run/a")) == (200, 204)
        for key in ("/team/precious", "/team/run/../precious", "/team/run2/a", ""):
            assert status("DELETE", key) == 403
        batch = b"<Delete><Object><Key>team/precious</Key></Object></Delete>"
        assert status("POST", "?delete", batch) == 403
    assert contents(store) == ["team/precious"]


@pytest.mark.slow
@needs_minio
def test_minio_is_started_and_probed(cli, tmp_path):
    ran = cli("run", "reference-s3", "--s3-server", "minio", *SOME, "--json", "out.json")
    environment, seen = statuses(tmp_path)
    assert seen == {"pass"}, ran.stdout
    assert environment["s3_server"].startswith("minio")
    assert "multipart" in environment["s3_probe"]
    assert "accepts // in a key" not in environment["s3_quirks"]


def containers():
    """The published ports of each container of the image."""
    words = ["--all", "--format={{.Ports}}", f"--filter=ancestor={os.environ['MINIO_IMAGE']}"]
    return subprocess.check_output(["docker", "ps", *words], text=True, timeout=60).splitlines()


@pytest.mark.slow
@needs_docker
def test_the_reference_is_conformant_in_the_container(cli, tmp_path):
    ran = cli("run", "reference-s3", "--s3-server", "minio-container", "--json", "out.json")
    assert "reference-s3 is conformant" in ran.stdout, ran.stdout
    assert os.environ["MINIO_IMAGE"] in statuses(tmp_path)[0]["s3_server"]
    assert not containers()


@pytest.mark.slow
@needs_docker
def test_the_container_stays_on_loopback_and_goes_when_the_run_is_killed(cli):
    with cli("run", "reference-s3", "--s3-server", "minio-container", wait=False) as run:
        try:
            assert run.stdout.readline().startswith("Checking reference-s3")
            (ports,) = containers()
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    assert ports.startswith("127.0.0.1:")
    assert eventually(lambda: not containers(), 60)
