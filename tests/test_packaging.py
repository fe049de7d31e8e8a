"""Installed outside the checkout, the package does the main job and disturbs nothing."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.conftest import CHECKOUT

pytestmark = pytest.mark.slow


def call(*words, cwd=None):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST_"))}
    ran = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(tmp_path, source):
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (CHECKOUT / ".git").exists():
        requirement = f"git+{CHECKOUT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    venv = tmp_path / "a venv"
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/python", "-m", "pip", "install", "--no-deps", requirement)
    # The dependencies are borrowed from this environment; the package itself comes first.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import conformance; print(conformance.__file__)"
    assert call(venv / "bin/python", "-c", where, cwd=tmp_path).startswith(str(venv))
    words = ("run", "--profile", "quick", "--report-dir", "out")
    assert "filesystem is partial" in call(venv / "bin/dcp-conformance", *words, cwd=tmp_path)
    assert (tmp_path / "out/report.html").exists()

    unrelated = (
        "import sys\ndef test():\n    assert not {'conformance', 'torch'} & set(sys.modules)"
    )
    (tmp_path / "test_unrelated.py").write_text(unrelated)
    assert "1 passed" in call(
        venv / "bin/python", "-m", "pytest", "test_unrelated.py", cwd=tmp_path
    )
