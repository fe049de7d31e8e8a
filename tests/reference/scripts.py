"""Runs a Python command in the repository, and leaves none of its processes behind."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def python(*arguments, timeout=240):
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except BaseException:
            for process in *job.children(recursive=True), job:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            raise
    assert job.returncode == 0, output
    return output
