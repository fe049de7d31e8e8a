"""The thing that is named is the thing that is checked."""

import json

import pytest

from conformance import UsageError

SIMPLE = "roundtrip.subset"
SOUND = "from tests.misbehaving import backend\ntarget = backend()\n"
FAULTY = "from tests.misbehaving import doing\ntarget = doing(lambda: 1 / 0)\n"
LAZY = """
def __getattr__(name):
    if name != "target":
        raise AttributeError(name)
    import inner
    return inner.target
"""


@pytest.mark.parametrize("name", ["json", "torch", "reference_impl"])
def test_a_file_is_checked_although_a_module_has_its_name(run_checks, tmp_path, name):
    (tmp_path / f"{name}.py").write_text(FAULTY)
    assert "ZeroDivision" in run_checks(f"{tmp_path}/{name}.py:target", SIMPLE)[SIMPLE].message


def test_a_file_whose_package_is_hidden_by_an_installed_one_is_wrong_usage(run_checks, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(SOUND)
    with pytest.raises(UsageError, match="that name is taken by"):
        run_checks(f"{tmp_path}/torch/__init__.py:target", SIMPLE)


@pytest.mark.parametrize(
    ("source", "says"), [("import no_such_client", "no_such_client"), ("def", "SyntaxError")]
)
def test_a_lazy_import_that_fails_is_wrong_usage(run_checks, tmp_path, source, says):
    (tmp_path / "inner.py").write_text(source)
    (tmp_path / "lazy.py").write_text(LAZY)
    with pytest.raises(UsageError, match=f"Cannot import .*lazy.py: .*{says}"):
        run_checks(f"{tmp_path}/lazy.py:target", SIMPLE)


@pytest.mark.parametrize("words", [[""], [" "], ["--writer", "", "--reader", ""]])
def test_an_empty_name_is_wrong_usage(cli, words):
    ran = cli("run", *words)
    assert (ran.returncode, "is empty" in ran.stdout) == (2, True)


def test_the_projects_own_modules_do_not_matter_and_the_report_names_the_files(cli, tmp_path):
    for name in ("json", "random", "select"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not for the suite')")
    (tmp_path / "mine.py").write_text(f"import os, xxhash\nos.chdir('/')\n{SOUND}")
    only = ("--only", SIMPLE, "--only", "async.process-mode", "--profile", "quick")
    ran = cli("run", "mine.py:target", *only, "--json", "out.json")
    assert ran.returncode == 0, ran.stdout
    environment = json.loads((tmp_path / "out.json").read_text())["environment"]
    assert environment["adapter_file"].startswith(f"{tmp_path}/mine.py (sha256 ")
    assert "reference_impl/writer.py" in environment["writer_file"]
    assert "xxhash" in environment
