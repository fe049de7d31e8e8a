"""The command line, conformance_tests and plain pytest in a checkout."""

import json
import os
import subprocess
import sys

import pytest

from conformance.checks import catalogue
from tests.conftest import CHECKOUT

USERS_TESTS = """
from conformance import Backend, conformance_tests
from reference_impl import ReferenceReader
from tests.planted.roundtrip import DropsConjugateBit

test_acme = conformance_tests(
    Backend(name="acme", writer=lambda at: DropsConjugateBit(at), reader=ReferenceReader),
    only=["roundtrip.*views"],
)
"""


def pytest_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, words)]
    env = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    env["PYTHONPATH"] = str(CHECKOUT)
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def test_help_imports_neither_torch_nor_pytest(cli):
    ran = cli("run", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in ran.stdout.splitlines()}
    assert ran.returncode == 0
    assert "argparse" in imported
    assert not {"torch", "pytest", "hypothesis"} & imported


@pytest.mark.slow
def test_list_and_explain(cli):
    listed = cli("list").stdout
    assert all(check in listed for check in catalogue())
    assert "needed so that no data is lost" in cli("explain", "crash.commit-is-last").stdout.lower()


def test_two_classes_with_arguments_in_a_folder_with_its_own_pytest_settings(cli, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    (tmp_path / "conftest.py").write_text("raise SystemExit('not for the suite')")
    (tmp_path / "mine.py").write_text("from tests.misbehaving import NeedsRegion, ReferenceReader")
    root = tmp_path / "my root"
    root.mkdir()
    (root / "precious").write_text("kept")
    ran = cli(
        *("run", "--writer", "mine:NeedsRegion", "--reader", "mine:ReferenceReader"),
        *("--writer-arg", "region=north", "--writer-arg", "retries=3", "--root", root),
        *("--only", "protocol.*-future", "-n", 2, "--json", "out.json"),
        env={"PYTEST_ADDOPTS": "--no-such-flag"},
    )
    assert ran.returncode == 0, ran.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["verdict"] == "partial"
    assert [check["status"] for check in report["checks"]] == ["pass", "pass"]
    assert [entry.name for entry in root.iterdir()] == ["precious"]
    assert "\x1b" not in ran.stdout


def test_a_failure_is_explained_and_x_stops_at_it(cli, tmp_path):
    target = "tests.planted.roundtrip:DropsConjugateBit.local"
    only = ("--only", "roundtrip.conjugate-views", "--only", "roundtrip.subset")
    ran = cli("run", target, *only, "-x", "-n", 1)
    assert ran.returncode == 1
    assert "FAIL roundtrip.conjugate-views  wrong-data" in ran.stdout
    assert "Input     state = {'t0': torch.tensor([1 + 2j]).conj()}" in ran.stdout
    assert f"dcp-conformance run {target} --only roundtrip.conjugate-views --seed 0" in ran.stdout
    assert "roundtrip.subset" not in ran.stdout
    assert "Traceback" not in ran.stdout


@pytest.mark.slow
def test_conformance_tests_in_a_users_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    ran = pytest_in(tmp_path)
    assert "1 failed, 2 passed" in ran.stdout, ran.stdout
    assert "FAILED test_mine.py::test_acme[roundtrip.conjugate-views]" in ran.stdout


def test_plain_pytest_runs_the_suite_from_a_checkout(tmp_path):
    words = ("--dcp-target", "reference", "-k", "subset or partial", "-n", 2)
    ran = pytest_in(CHECKOUT, *words, f"--junitxml={tmp_path}/junit.xml")
    assert "2 passed" in ran.stdout, ran.stdout
    assert "reference is partial" in ran.stdout
    assert "roundtrip.subset" in (tmp_path / "junit.xml").read_text()


def test_repro_shows_this_torch_and_the_emulation(cli):
    import torch

    ran = cli("repro", "async-cpu")
    affected = torch.__version__ < "2.7"
    assert ran.returncode == affected
    assert ("EMULATION" in ran.stdout) != affected
    assert ran.stdout.count("[2.0, 2.0, 2.0]   <== WRONG") == 1
