import re
import shlex

import pytest

from tests.commands.project import CLASSES, acme


@pytest.mark.slow
def test_print_and_breakpoint_work_in_the_calling_process(cli, tmp_path):
    acme(tmp_path, "self.label.upper()", 'print("writing in", os.getpid()); breakpoint()')
    words = ["run", *CLASSES, "--only", "roundtrip.smoke-test", "--debug"]
    with cli(*words, wait=False, stdin=True) as run:
        output = run.communicate("p self.label\nc\n", timeout=300)[0]
    assert (run.returncode, f"writing in {run.pid}" in output) == (0, True), output
    assert "(Pdb) 'acme'" in output


@pytest.mark.slow
def test_pdb_starts_where_the_backend_raised(cli, tmp_path):
    acme(tmp_path, "self.label.upper()", "secret_local = 41; secret_local.upper()")
    with cli("run", *CLASSES, "--only", "roundtrip.subset", "--pdb", wait=False, stdin=True) as run:
        output = run.communicate("p secret_local + 1\nq\n", timeout=300)[0]
    assert (run.returncode, "(Pdb) 42" in output) == (1, True), output


@pytest.mark.slow
def test_a_crash_state_stays_with_the_line_that_loads_it(cli, tmp_path):
    acme(tmp_path, "self.label.upper()", 'print("in a job that may be killed")')
    words = ["--only", "crash.overwrite-is-atomic", "--profile", "quick"]
    ran = cli("run", *CLASSES, *words, "--claim", "atomic-overwrite", "--debug")
    assert (ran.returncode, "in a job that may be killed" in ran.stdout) == (1, True), ran.stdout
    assert list((tmp_path / "crash-state-1/stored").rglob(".metadata"))
    again = cli(*shlex.split(re.search("Replay +dcp-conformance (.*)", ran.stdout)[1]))
    assert (again.returncode, "loaded wrong data" in again.stdout) == (1, True), again.stdout


@pytest.mark.slow
def test_more_than_one_check_is_wrong_usage(cli):
    ran = cli("run", "--debug", "--only", "async")
    assert (ran.returncode, "Add --only CHECK" in ran.stdout) == (2, True)
