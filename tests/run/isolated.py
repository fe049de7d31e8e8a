"""Run reproducers, all forked from one import of torch."""

import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run_scripts(folder, scripts):
    """The exit status and the output of each script, by its name."""
    files = {name: folder / f"script_{number}.py" for number, name in enumerate(scripts)}
    for name, file in files.items():
        file.write_text(scripts[name], encoding="utf-8")
    command = [sys.executable, __file__, *map(str, files.values())]
    env = os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(folder), "PYTHONPATH": str(CHECKOUT)}
    ran = subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, timeout=1500, check=True
    )
    statuses = json.loads(ran.stdout)
    return {
        name: (status, file.with_suffix(".log").read_text(errors="replace"))
        for (name, file), status in zip(files.items(), statuses, strict=True)
    }


def _forked(file):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with Path(file).with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        runpy.run_path(file, run_name="__main__")
    except SystemExit as exiting:
        os._exit(int(exiting.code))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    del sys.path[0]
    import torch.distributed.checkpoint  # noqa: F401

    print(json.dumps([_forked(file) for file in sys.argv[1:]]))
