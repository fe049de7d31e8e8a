"""Nothing outlives a run, however it ends."""

import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from conformance.process.gates import eventually


def survivors(scratch):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(scratch) in process.environ().get("TMPDIR", ""):
                found.append(process)
    return found


@pytest.mark.parametrize(
    ("sent", "group", "workers", "medium"),
    [
        (signal.SIGINT, True, 2, "local"),
        pytest.param(signal.SIGTERM, False, 2, "s3", marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, False, 2, "s3", marks=pytest.mark.slow),
        (signal.SIGKILL, True, 1, "local"),
    ],
)
def test_a_signal_leaves_no_process_or_file(cli, tmp_path, sent, group, workers, medium):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import replace\n"
        "from tests.misbehaving import detaches_and_hangs\n"
        f"target = replace(detaches_and_hangs, medium={medium!r})\n"
    )
    words = ("--root", tmp_path / "root", "--timeout", 300, "-n", workers, "--json", "out.json")
    with cli("run", "mine:target", *words, wait=False, env={"DAEMONS": str(tmp_path)}) as run:
        try:
            assert eventually(lambda: list(tmp_path.glob("daemon-*")), 120)
            assert len(survivors(cli.scratch)) > 3
        finally:
            (os.killpg if group else os.kill)(run.pid, sent)
        output = run.communicate(timeout=60)[0]
    assert eventually(lambda: not survivors(cli.scratch), 30), survivors(cli.scratch)
    assert not [*cli.scratch.iterdir(), *(tmp_path / "root").iterdir()]
    if sent != signal.SIGKILL:
        assert (run.returncode, "Traceback" in output) == (3, False), output
        assert json.loads((tmp_path / "out.json").read_text())["verdict"] == "error"
