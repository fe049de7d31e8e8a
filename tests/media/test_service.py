import json
import pickle
import shutil
import threading
from contextlib import suppress
from dataclasses import replace
from http.client import HTTPConnection

import pytest

from conformance import Location, UsageError
from conformance.checks import catalogue
from conformance.media.service import relay
from conformance.settings import Settings
from tests.conftest import CHECKOUT
from tests.correct import rpc

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
needs_azurite = pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs azurite-blob")


@pytest.fixture
def served():
    with rpc.server() as (host, port):
        yield Location("", host=host, port=port)


@pytest.mark.slow
def test_a_server_of_the_users_is_left_as_it_was(cli, served, tmp_path):
    rpc.Client(served).ask("put", "theirs", b"kept")
    address = f"{served.host}:{served.port}"
    words = ["--service", address, "--only", "protocol.overwrite", "--report-dir", "out"]
    ran = cli("run", "tests.correct.rpc:unserved", *words)
    assert (ran.returncode, "Stays" in ran.stdout) == (0, False), ran.stdout
    assert list(pickle.loads(rpc.Client(served).ask("list", ""))) == ["theirs"]
    assert "service" in json.loads((tmp_path / "out/badge.json").read_text())["message"]


def test_a_finding_on_a_server_of_the_users_is_tried_on_the_control(run_checks, served):
    check, address = "distributed.uncoordinated-saves", f"{served.host}:{served.port}"
    if not catalogue()[check].available:
        pytest.skip("this torch lacks the feature")
    result = run_checks("tests.correct.rpc:unserved", check, service=address)[check]
    assert result.status == "absent", result.message


@pytest.mark.slow
def test_a_built_in_target_also_clears_a_server_of_the_users(cli):
    emulated = pytest.importorskip("conformance.targets.gcs_emulator")
    with emulated.emulator() as (host, port):
        ran = cli("run", "fsspec-gcs", "--service", f"{host}:{port}", "--only", "roundtrip.subset")
        client = HTTPConnection(host, port, timeout=30)
        client.request("GET", f"/storage/v1/b/{emulated.BUCKET}/o")
        assert (ran.returncode, json.load(client.getresponse()).get("items", [])) == (0, [])


@pytest.mark.slow
def test_without_a_filesystem_the_report_says_what_stays_and_what_was_not_tried(cli, tmp_path):
    ran = cli("run", "tests.correct.rpc:blind", "--only", "roundtrip.subset", "--json", "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert f"still there, under {report['environment']['prefix']}/" in ran.stdout
    assert {"crash.missing-data-is-noticed", "crash.survives-power-loss"} <= {*report["left_out"]}


@pytest.mark.parametrize(
    ("sent", "whole"),
    [
        (b"GET /a HTTP/1.1\r\nHost: h\r\n\r\n", True),
        (b"GET /a HTTP/1.1\r\nHost: h\r\n", False),
        (b"PUT /a HTTP/1.1\r\nContent-Length: 1\r\n\r\n", False),
        (b"GET key\r\n\r\n", False),
    ],
)
def test_the_relay_waits_for_more_unless_a_request_is_plainly_whole(sent, whole):
    assert bool(relay._WHOLE.fullmatch(sent)) == whole


class NamesItsLocation(rpc.Writer):
    def publish(self, manifest):
        super().publish(manifest)
        self.ask("put", f"{self.path}/owner", self.path.encode())


class RefusesACopy(rpc.Reader):
    def manifest(self, rank):
        if self.ask("get", f"{self.path}/owner") != self.path.encode():
            raise ValueError("this checkpoint was saved elsewhere")
        return super().manifest(rank)


rooted = rpc.adapter("rooted", NamesItsLocation, RefusesACopy)


@pytest.mark.slow
def test_checkpoints_that_cannot_be_moved_are_saved_anew_for_each_trial(run_checks):
    (result,) = run_checks(f"{__name__}:rooted", "crash.neighbours-*", profile="quick").values()
    assert result.status == "pass", result.message


class ConnectsWhenBuilt(rpc.Writer):
    def __init__(self, at):
        super().__init__(at)
        self.ask("list", at.uri)


eager = rpc.adapter("eager", ConnectsWhenBuilt)


@pytest.mark.slow
def test_a_constructor_that_fails_on_one_rank_is_no_hang_of_the_others(run_checks):
    (result,) = run_checks(f"{__name__}:eager", "crash.failed-write-*", timeout=8).values()
    assert result.status == "pass", result.message


class BacksOffUnseen(rpc.Reader):
    """As a pool or a native client does, it pauses in a way that the suite cannot shorten."""

    attempts = 1

    def ask(self, *request):
        for pause in (0.1 * 2**n for n in range(10)):
            with suppress(ConnectionError):
                return super().ask(*request)
            threading.Event().wait(pause)
        raise ConnectionError


patient = rpc.adapter("patient", reader=BacksOffUnseen)


@pytest.mark.slow
def test_an_outage_ends_before_a_slow_back_off_looks_like_a_hang(run_checks):
    check = "crash.failed-read-is-reported"
    result = run_checks(f"{__name__}:patient", check, timeout=5, profile="quick")[check]
    assert result.status == "pass", result.message


@pytest.mark.slow
def test_a_grpc_deadline_holds_on_the_host_whose_clock_is_behind(run_checks):
    pytest.importorskip("grpc")
    (result,) = run_checks("tests.media.over_grpc:backend", "roundtrip.subset").values()
    assert result.status == "pass", result.message


def adapter_file(folder, served, **options):
    """Its clients have the server's own address, where `direct` is named."""
    fields = ", ".join(f"{name}={value}" for name, value in options.items())
    (folder / "adapter.py").write_text(
        "from dataclasses import replace\nfrom tests.correct.rpc import *\n"
        f"direct = lambda build: lambda at: build(replace(at, host={served.host!r},"
        f" port={served.port}))\nbackend = adapter('own', service=None, {fields})"
    )
    return f"{folder}/adapter.py:backend"


@pytest.mark.parametrize("role", ["writer", "reader"])
def test_going_round_the_relay_is_an_error(run_checks, served, tmp_path, role):
    target = adapter_file(tmp_path, served, **{role: f"direct({role.title()})"})
    address = f"{served.host}:{served.port}"
    (result,) = run_checks(target, "roundtrip.subset", service=address).values()
    assert (result.status, "goes round the suite's relay" in result.message) == ("error", True)


def test_a_connection_that_an_import_opens_is_not_shared_by_forks(run_checks, served, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, socket\nfrom tests.correct import rpc\n"
        f"line, opener = socket.create_connection({served.host, served.port}), os.getpid()\n"
        "def writer(at):\n    assert os.getpid() == opener\n    return rpc.Writer(at)\n"
        "backend = rpc.adapter('mine', writer)"
    )
    (result,) = run_checks(f"{tmp_path}/mine.py:backend", "distributed.per-rank-state").values()
    assert result.status == "pass", result.message


def test_a_filesystem_that_shows_nothing_is_an_error(run_checks, served, tmp_path):
    target = adapter_file(tmp_path, served, filesystem="lambda at: (Blobs(at), 'elsewhere')")
    rpc.Client(served).ask("put", "elsewhere/theirs", b"kept")
    address = f"{served.host}:{served.port}"
    (result,) = run_checks(target, "roundtrip.subset", service=address).values()
    assert (result.status, "shows no file" in result.message) == ("error", True)
    assert rpc.Client(served).ask("get", "elsewhere/theirs") == b"kept"


@pytest.mark.slow
def test_without_an_address_kills_still_run(cli, served, tmp_path):
    clients = {"writer": "direct(Writer)", "reader": "direct(Reader)", "filesystem": None}
    target = adapter_file(tmp_path, served, **clients)
    ran = cli("run", target, "--only", "crash.commit-is-last", "--profile", "quick")
    assert "pass          crash.commit-is-last" in ran.stdout, ran.stdout
    assert "There was no address to relay" in ran.stdout


@pytest.mark.parametrize("text", ["", "host", "redis://h:1", "u:secret@h:1", "h:0", "h:99999"])
def test_a_bad_address_is_wrong_usage_and_is_not_repeated(text):
    with pytest.raises(UsageError, match=r"^--service must be HOST:PORT, with no scheme"):
        Settings(service=text)


def test_service_options_need_the_medium(run_checks):
    with pytest.raises(UsageError, match="go only with medium='service'"):
        replace(rpc.backend, medium="local")
    with pytest.raises(UsageError, match="needs the service medium"):
        run_checks("filesystem", service="127.0.0.1:1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        pytest.param(f"{CHECKOUT}/examples/redis_backend/redis_storage.py", marks=needs_redis),
        "tests.correct.rpc",
    ],
    ids=["redis", "rpc"],
)
def test_a_correct_backend_is_conformant(cli, target):
    ran = cli("run", f"{target}:backend", "-n", 1)
    assert " is conformant" in ran.stdout, ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcs", pytest.param("azure", marks=needs_azurite)])
def test_the_reference_manager_survives_kills_on_an_emulator(run_checks, name):
    pytest.importorskip("gcp_storage_emulator")
    check = "manager.crashed-save-is-never-chosen"
    result = run_checks(f"tests.media.emulated:{name}", check, profile="quick")[check]
    assert (result.status, "exchanges" in result.tiers) == ("pass", True), result.message
