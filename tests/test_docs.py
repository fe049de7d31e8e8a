"""The manual stays true: its snippets run, its links lead somewhere, and its names exist."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from conformance.adapter import LIMITS, Backend, Manager
from conformance.checks import catalogue
from conformance.cli import parser
from conformance.options import OPTIONS
from scripts.catalogue import PAGE, page
from tests.conftest import CHECKOUT

PAGES = {p: p.read_text() for p in [*CHECKOUT.glob("*.md"), *sorted(CHECKOUT.glob("docs/*.md"))]}


def blocks(text, language):
    return re.findall(rf"(?<!<!-- not-run -->\n)```{language}\n(.*?)```", text, re.DOTALL)


def pages(language=None):
    chosen = [path for path, text in PAGES.items() if not language or blocks(text, language)]
    return pytest.mark.parametrize("path", chosen, ids=lambda path: path.name)


def test_the_catalogue_is_current():
    assert PAGE.read_text() == page(), "run scripts/tox -e catalogue"


@pages("python")
def test_python_snippets_run(path, tmp_path):
    (tmp_path / "snippets.py").write_text("\n".join(blocks(PAGES[path], "python")))
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT), "AWS_EC2_METADATA_DISABLED": "true"}
    ran = subprocess.run(
        [sys.executable, "snippets.py"], cwd=tmp_path, env=env, capture_output=True, timeout=300
    )
    assert ran.returncode == 0, ran.stderr.decode()


def test_every_command_line_parses():
    shell = "\n".join(block for text in PAGES.values() for block in blocks(text, "sh"))
    starts = r"(?:^dcp-conformance |-m conformance )(.*)|-e (?:conformance|s3-\S+|torch\S+) -- (.*)"
    found = re.findall(starts, shell.replace("\\\n", " "), re.MULTILINE)
    assert len(found) > 10
    for whole, of_run in found:
        words = shlex.split((whole or f"run {of_run}").partition(" >")[0], comments=True)
        assert parser().parse_args(words).function


@pages()
def test_links_check_ids_and_tox_environments_exist(path):
    text = PAGES[path]
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (path.parent / link).exists(), link
    groups = "|".join({check.partition(".")[0] for check in catalogue()})
    for check in re.findall(rf"(?:`|--only )((?:{groups})\.[a-z]+(?:-[a-z0-9]+)+)\b", text):
        assert check in catalogue() or path.name == "writing-a-check.md", check
    for name in re.findall(r"scripts/tox -e ([a-z0-9-]+)", text):
        assert re.sub("^(torch|fsspec-)", "", name) in (CHECKOUT / "tox.ini").read_text(), name


def test_every_option_limit_and_guarantee_is_in_the_manual():
    manual = "".join(text for path, text in PAGES.items() if path != PAGE)
    names = [*(f"--{option}" for option in OPTIONS), *LIMITS, *Backend.guarantees]
    assert [name for name in [*names, *Manager.guarantees] if f"`{name}" not in manual] == []
