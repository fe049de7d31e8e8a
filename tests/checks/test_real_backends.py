"""Whole runs: no false alarm on correct backends, and the known faults of released ones."""

import json
import shutil

import pytest
import torch

pinned = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="these findings are those of torch 2.13"
)


@pytest.fixture
def report_of(cli, tmp_path):
    def run(*words):
        ran = cli("run", *words, "--json", "report.json", "-n", 1)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["verdict"] == ("partial" if "quick" in words else "conformant"), ran.stdout
        assert f"{report['required']} of {report['required']} required" in ran.stdout, ran.stdout
        assert ran.returncode == 0
        if torch.__version__.startswith("2.13."):
            # What the harness breaks for every backend would look like a fault of torch.
            excused = {c["id"] for c in report["checks"] if c["status"] == "upstream"}
            assert excused <= {"async.conjugate-views"}, ran.stdout
        return report

    return run


@pinned
@pytest.mark.slow
def test_torchs_own_classes_are_conformant_without_crash_guarantees(report_of):
    module = "torch.distributed.checkpoint"
    report = report_of(
        "--writer", f"{module}:FileSystemWriter", "--reader", f"{module}:FileSystemReader"
    )
    lacking = {name for name, held in report["guarantees"].items() if held is False}
    assert lacking - {"durable", "power-safe"} == {"atomic-overwrite", "detects-corruption"}
    assert report["guarantees"]["durable"] is (False if shutil.which("strace") else None)
    mixture = next(c for c in report["checks"] if c["id"] == "crash.overwrite-is-atomic")
    assert (mixture["status"], mixture["outcome"]) == ("absent", "wrong-data")
    assert any("<== the crash" in line for line in mixture["details"])
    assert "w0 mixed (it holds the new 'w2')" in mixture["evidence"]


@pytest.mark.slow
def test_the_reference_holds_every_guarantee(report_of):
    held = {name for name, held in report_of("reference")["guarantees"].items() if held}
    assert held >= {"atomic-overwrite", "detects-corruption", "bounded-memory"}
    assert (held >= {"durable", "power-safe"}) == bool(shutil.which("strace"))


@pytest.mark.slow
def test_the_reference_holds_every_guarantee_on_moto(report_of):
    """The default profile runs in the container; see tests/media/test_s3.py."""
    guarantees = report_of("reference-s3", "--profile", "quick")["guarantees"]
    assert guarantees.pop("power-safe") is None  # only a local disk can lose power
    assert guarantees.pop("respects-umask") is None
    assert all(guarantees.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sqlite", "native", "pooled", "mapped", "objects", "drafts"])
def test_a_correct_backend_of_another_design_raises_no_alarm(report_of, name):
    profile = "quick" if name == "objects" else "default"  # one request an item takes minutes
    assert report_of(f"tests.correct.{name}:backend", "--profile", profile)["checks"]


@pinned
@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "check", "status", "outcome", "says"),
    [
        ("filesystem-threads", "crash.failed-write-is-reported", "fail", "unloadable", "KeyError"),
        ("filesystem-threads", "async.failure-reaches-future", "fail", "unloadable", "succeeded"),
        ("filesystem-threads", "crash.retry-survives-cleanup", "fail", "wrong-data", "returned"),
        ("huggingface", "roundtrip.non-tensor-values", "fail", "unloadable", "The load raised"),
        ("huggingface", "roundtrip.conjugate-views", "fail", "wrong-data", "(1+2j)"),
        ("huggingface", "crash.new-or-nothing", "fail", "wrong-data", "before write_data"),
        (
            "s3torchconnector",
            "crash.retry-survives-cleanup",
            "fail",
            "unloadable",
            "retry returned",
        ),
        ("s3torchconnector", "distributed.uncoordinated-saves", "absent", "wrong-data", "differs"),
        ("fsspec-s3", "s3.odd-names", "fail", "unloadable", "at 'run1'"),
    ],
)
def test_a_fault_of_released_software_is_found(run_checks, target, check, status, outcome, says):
    packages = {"huggingface": "safetensors", "fsspec-s3": "s3fs", "filesystem-threads": "torch"}
    pytest.importorskip(packages.get(target, target))
    result = run_checks(target, check)[check]
    assert (result.status, result.outcome) == (status, outcome), result.message
    assert says in result.message


@pytest.mark.slow
def test_a_large_save_in_one_request_is_tried_too(run_checks):
    pytest.importorskip("s3fs")
    (result,) = run_checks("fsspec-s3", "crash.large-saves-are-safe").values()
    assert (result.status, result.trials > 1) == ("pass", True), result.message
