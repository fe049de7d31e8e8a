import ast
import os

import pytest

from conformance import scratch
from tests.conftest import CHECKOUT


@pytest.fixture
def ours(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/file").write_text("mine")
    made = scratch.make(str(tmp_path), "ours")
    yield made
    made.remove()
    assert (tmp_path / "theirs/file").read_text() == "mine"


@pytest.mark.parametrize("path", ["theirs", "ours/../theirs", "ours-too/file"])
def test_nothing_outside_a_folder_of_the_suite_is_deleted(ours, tmp_path, path):
    for delete in (scratch.remove, scratch.empty):
        with pytest.raises(PermissionError, match="not inside a folder that the suite made"):
            delete(f"{tmp_path}/{path}")


@pytest.mark.parametrize("path", ["link", "link/file"])
def test_a_link_is_removed_and_not_followed(ours, tmp_path, path):
    os.symlink(tmp_path / "theirs", f"{ours.path}/link")
    scratch.remove(f"{ours.path}/{path}")
    assert os.listdir(ours.path) == []


def test_a_folder_that_has_taken_the_place_of_ours_is_spared(ours, tmp_path):
    os.rename(ours.path, tmp_path / "moved")
    os.rename(tmp_path / "theirs", ours.path)
    scratch.remove(f"{ours.path}/file")
    ours.remove()
    assert os.listdir(ours.path) == ["file"]
    os.rename(ours.path, tmp_path / "theirs")


def test_no_other_module_deletes_through_a_path_object():
    """ruff bans the functions, but cannot tell a method's owner."""
    deleting = {
        file.name
        for file in (CHECKOUT / "conformance").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("unlink", "rmdir", "rmtree")
    }
    assert deleting == {"scratch.py"}
