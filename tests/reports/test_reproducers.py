import ast
import os

import pytest
from conformance.reproducers import GROUPS
from conformance.reproducers.script import Failure, script

from conformance import targets
from conformance.checks import catalogue
from conformance.results import CheckResult, Outcome, Status
from conformance.settings import Settings, TargetName
from tests.planted import all_faults
from tests.reports.isolated import run_scripts

FAULTY = "tests.reports.faulty"
RECIPE = "base = values([4, 4], 0)\nstate = {'t0': base.t(), 't1': noise(torch.int16, [3], 0)}"
EXAMPLES = {"async.schedules": "# save, change in place, save, wait for newest"}
SPAWNING = ("async.process-mode", "async.process-failure-reaches-future")
# Trying all takes minutes. REPRODUCERS_STEP=1 does so, for a change to the reproducers.
SAMPLED = int(os.environ.get("REPRODUCERS_STEP", 5))


def scripted(name="reference"):
    backend = targets.load(TargetName(name))
    return [i for i, c in catalogue().items() if i.startswith(GROUPS) and c.applies_to(backend)]


def script_for(check_id, name, example=None, **settings):
    """The script that a failure of this check would get, whether or not it fails."""
    example = EXAMPLES.get(check_id, RECIPE) if example is None else example
    result = CheckResult(check_id, "required", Status.FAIL, outcome=Outcome.HANG, example=example)
    name = TargetName(name) if isinstance(name, str) else name
    return script(Failure(result, targets.load(name), name, Settings(**settings)))


def failing(runs):
    return {name: output for name, (status, output) in runs.items() if status != 0}


def must_pass_like_the_checks(run_checks, folder, scripts, target):
    """torch's own faults fail a script as they fail its check, on any backend."""
    assert all(scripts.values())
    for check_id, output in failing(run_scripts(folder, scripts)).items():
        assert run_checks(target, check_id)[check_id].status is Status.UPSTREAM, output


@pytest.mark.slow
@pytest.mark.long
def test_every_script_passes_on_a_correct_backend(run_checks, tmp_path):
    scripts = {i: script_for(i, "reference") for i in scripted() if i not in SPAWNING}
    must_pass_like_the_checks(run_checks, tmp_path, scripts, "reference")


@pytest.mark.slow
@pytest.mark.long
def test_scripts_that_spawn_pass_on_a_correct_backend(run_checks, tmp_path):
    scripts = {i: script_for(i, "reference") for i in scripted() if i in SPAWNING}
    must_pass_like_the_checks(run_checks, tmp_path, scripts, "reference")


@pytest.mark.slow
@pytest.mark.long
def test_scripts_pass_on_s3(run_checks, tmp_path):
    scripts = {i: script_for(i, "reference-s3") for i in scripted("reference-s3")[::SAMPLED]}
    must_pass_like_the_checks(run_checks, tmp_path, scripts, "reference-s3")


@pytest.mark.slow
@pytest.mark.long
def test_every_script_passes_under_a_limit_and_without_an_example(run_checks, tmp_path):
    # roundtrip.sizes asks psutil for free memory, so it has a script only with its example.
    ids = [i for i in scripted() if i not in (*SPAWNING, "roundtrip.sizes")]
    scripts = {i: script_for(i, "reference", "", limits=("odd-keys",)) for i in ids}
    must_pass_like_the_checks(run_checks, tmp_path, scripts, "reference")


CASES = {
    ("rounding", "roundtrip.tensors"): "'t0' was tensor(",
    ("rounding", "roundtrip.subset"): "'t0' was tensor(",
    ("later", "roundtrip.shared-storage"): "and loaded as",
    ("scribbling", "roundtrip.source-unchanged"): "and became",
    ("rude", "roundtrip.nested-keys"): "OSError",
    ("dying", "protocol.acknowledged-save-loads"): "status 7",
    ("listed", "protocol.reuse"): "",
    ("remembering", "protocol.newer-save-is-seen"): "that another has now replaced",
    ("aliasing", "async.tensors-are-staged"): "and loaded as",
    ("aliasing", "async.shards-are-staged"): "after async_save had returned",
}


@pytest.mark.slow
def test_a_real_failure_gets_a_script_that_fails_until_the_backend_is_fixed(run_checks, tmp_path):
    results = {
        case: run_checks(f"{FAULTY}:{case[0]}", case[1], profile="quick")[case[1]] for case in CASES
    }
    scripts = {case: result.reproducer for case, result in results.items()}
    scripts["fixed"] = scripts["rounding", "roundtrip.tensors"].replace("lossy=True", "lossy=False")
    assert all(scripts.values())
    runs = run_scripts(tmp_path, scripts)
    assert runs["fixed"][0] == 0, runs["fixed"][1]
    for case, says in CASES.items():
        status, output = runs[case]
        assert status != 0, case
        assert says in output, case
        assert "SyntaxError" not in output and "ModuleNotFoundError" not in output, output
    assert runs["listed", "protocol.reuse"][0] == 7


@pytest.mark.slow
@pytest.mark.long
def test_the_scripts_of_planted_faults_fail(run_checks, tmp_path):
    scripts = {}
    for fault in all_faults()[::SAMPLED]:
        if fault.check.startswith(GROUPS) and catalogue()[fault.check].available:
            result = run_checks(fault.target, fault.check, timeout=fault.timeout)[fault.check]
            scripts[fault.check, fault.target] = result.reproducer
    runs = run_scripts(tmp_path, scripts)
    assert [case for case, (status, _) in runs.items() if status == 0] == []
    mistakes = ("NameError", "ModuleNotFoundError", "'Subject' object has no")
    assert {c: out for c, out in failing(runs).items() if any(m in out for m in mistakes)} == {}


def test_only_violations_get_a_script(run_checks):
    (passed,) = run_checks("reference", "protocol.reuse").values()
    (stale,) = run_checks(f"{FAULTY}:stale", "protocol.reuse").values()
    assert (passed.status, passed.reproducer) == (Status.PASS, "")
    assert (stale.status, stale.reproducer) == (Status.FAIL, "")


def test_a_round_trip_script_is_short_and_names_the_classes():
    text = script_for("roundtrip.views", "filesystem-threads", "state = {'t0': values([2], 0)}")
    assert len([line for line in text.splitlines() if line and line[0] != "#"]) <= 55
    assert "FileSystemWriter(at, thread_count=2)" in text


def test_classes_from_the_command_line_keep_their_arguments():
    stock = "torch.distributed.checkpoint:FileSystem"
    arguments = {"thread_count": 3, "_extensions": ["'\n\udcff"]}
    name = TargetName(writer=f"{stock}Writer", reader=f"{stock}Reader", writer_args=arguments)
    calls = [
        n
        for n in ast.walk(ast.parse(script_for("protocol.reuse", name)))
        if isinstance(n, ast.Call)
    ]
    (call,) = (each for each in calls if ast.unparse(each.func) == "FileSystemWriter")
    assert {k.arg: ast.literal_eval(k.value) for k in call.keywords[1:]} == arguments


@pytest.mark.slow
def test_an_adapter_that_cannot_be_written_down_is_imported(tmp_path):
    text = script_for("roundtrip.tensors", f"{FAULTY}:opaque")
    assert "dcp-conformance to import its adapter" in text
    ((status, output),) = run_scripts(tmp_path, {"opaque": text}, blocked=()).values()
    assert status == 1
    assert "and loaded as" in output
