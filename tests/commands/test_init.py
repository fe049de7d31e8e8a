import configparser
import runpy
import subprocess
import sys

import pytest
import yaml

from conformance import Location
from conformance.cli import main
from tests.commands.project import acme


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda: (main(["init"]), "".join(capsys.readouterr()))


@pytest.mark.slow
def test_what_it_writes_checks_a_package(init, cli, tmp_path):
    (package := tmp_path / "src/store").mkdir(parents=True)
    (package / "__init__.py").touch()
    (tmp_path / "pyproject.toml").touch()
    acme(package)
    subprocess.run(["git", "init", "-q"], check=True, timeout=60)
    subprocess.run(["git", "config", "remote.origin.url", "git@github.com:o/r.git"], timeout=60)
    status, output = init()
    assert status == 0
    assert "(https://github.com/o/r/raw/badges/conformance/badge.svg)" in output
    workflow = yaml.safe_load((tmp_path / ".github/workflows/conformance.yml").read_text())
    target = workflow["jobs"]["conformance"]["steps"][0]["with"]["target"]
    (tox := configparser.ConfigParser()).read("tox.ini")
    assert target in tox["testenv:conformance"]["commands"]
    ran = cli("run", target, "--only", "roundtrip.smoke-test")
    assert "Acme is partial: 1 of 1 selected" in ran.stdout, ran.stdout


def test_it_replaces_nothing(init, tmp_path):
    acme(tmp_path)
    (tmp_path / "tox.ini").write_text("[tox]\n")
    (tmp_path / "conformance_adapter.py").write_text("mine")
    assert "tox -c tox-conformance.ini" in init()[1]
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert "Wrote" not in init()[1]
    assert {file: file.read_bytes() for file in before} == before
    assert (before[tmp_path / "tox.ini"], (tmp_path / "conformance_adapter.py").read_text()) == (
        b"[tox]\n",
        "mine",
    )


SEVERAL = """\
import boto3
from torch.distributed import checkpoint as dcp

class Located:
    def __init__(self, bucket, prefix, *, codec, level=3):
        self.given = bucket, prefix, codec

class BlobWriter(Located):
    def write_data(self): ...
    def finish(self): ...

class BlobReader(Located, dcp.FileSystemReader): ...
class FastReader(dcp.FileSystemReader): ...

class CheckpointKeeper:
    def __init__(self, states, folder, keep_last=3):
        self.given = states, folder, keep_last
    def save(self, step): ...
    def resume(self, step): ...
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_each_pair_reader_and_manager_gets_an_adapter(init, tmp_path, encoding):
    (tmp_path / f"several_{encoding[-1]}.py").write_text(SEVERAL, encoding, newline="\r\n")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv/pyvenv.cfg").touch()
    acme(tmp_path / "venv")
    assert init()[0] == 0
    sys.path.append(str(tmp_path))
    made, at = runpy.run_path("conformance_adapter.py"), Location("s3://b/p")
    assert made["blob_backend"].writer(at).given == ("b", "p", ...)
    assert made["fast_backend"].reader_only
    assert made["checkpoint_keeper_manager"].open(at, {}, 2).given == ({}, "s3://b/p", 2)
    assert "acme_backend" not in made


def test_an_empty_project_is_told_so(init, tmp_path):
    status, output = init()
    assert (status, "No StorageWriter" in output, list(tmp_path.iterdir())) == (2, True, [])
