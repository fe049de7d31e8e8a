import inspect
import os
import posix
import re

import pytest

from conformance.process import patches
from tests.conftest import CHECKOUT


def test_every_patch_has_its_reason_and_is_in_the_manual():
    manual = (CHECKOUT / "docs/architecture.md").read_text()
    for name, function in inspect.getmembers(patches, inspect.isfunction):
        if function.__module__ == patches.__name__:
            assert function.__doc__, name
            assert f"`{name}`" in manual


def test_no_other_module_patches():
    patching = re.compile(r"unittest\.mock|vars\((os|time|sys|asyncio|util)\)\[")
    files = (CHECKOUT / "conformance").rglob("*.py")
    assert [file.name for file in files if patching.search(file.read_text())] == ["patches.py"]


def sync_in_wrong_ways(workspace):
    os.close(closed := os.open(workspace.private, os.O_RDONLY))
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fsync(closed)
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fsync(os.open(workspace.private, os.O_PATH))
    with pytest.raises(OSError, match="Invalid argument"):
        os.fdatasync(os.pipe()[1])
    return os.fsync is posix.fsync


@pytest.mark.parametrize("has_root", [False, True])
def test_a_wrong_fsync_raises_and_a_chosen_disk_gets_them_all(open_runner, tmp_path, has_root):
    with open_runner("filesystem", root=str(tmp_path) if has_root else None) as runner:
        evidence = runner.in_worker(sync_in_wrong_ways)
    assert (evidence.finding, evidence.value) == (None, has_root)
