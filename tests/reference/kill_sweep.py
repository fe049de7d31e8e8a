"""Run as a script: SIGKILL a forked manager before each change it makes to the file system."""

import itertools
import json
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from tests.reference.backends import SQLITE, STOCK
from tests.reference.places import advance, local_place, named, stamps, states_at

SETUPS = {"reference": {}, "stock": STOCK, "sqlite": SQLITE, "native": {"engine": "native"}}
# The step to load, the step to save, the value that is saved, and what may be resumed.
SCENARIOS = {
    "next": (None, 30, 30, [(20, 20), (30, 30)]),
    "again": (None, 20, 21, [(20, 20), (20, 21)]),
    "rollback": (10, 15, 15, [(20, 20), (15, 15)]),
}
CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "sqlite3.connect"}


def die_at(count):
    changes = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and next(changes) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def resume(place, options):
    states = states_at(-1)
    with place.open(states, **options) as manager:
        resumed = manager.load()
    assert not resumed.skipped, resumed
    (value,) = stamps(states)
    return resumed.step, value


def play(place, options, scenario, kill_at=None):
    start, step, value, _ = scenario
    states = states_at(-1)
    with place.open(states, keep_latest_k=1, **options) as manager:
        manager.load(start)
        advance(states, value)
        if kill_at is not None:
            die_at(kill_at)
        manager.save(step)


def sweep(root, options, scenario):
    place = local_place("dcp", root / "run")
    start, step, value, allowed = scenario
    seen = set()
    for count in itertools.count():
        shutil.rmtree(root / "run", ignore_errors=True)
        shutil.copytree(root / "start", root / "run")
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(30)
                play(place, options, scenario, count)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == 0:
            break
        assert status == -signal.SIGKILL, status
        seen.add(resume(place, options))
        assert seen <= set(allowed), (count, seen)
        play(place, options, (start if step < 20 and place.has(start) else None, step, 99, None))
        assert resume(place, options) == (step, 99), count
        assert set(os.listdir(place.folder)) == named(step), (count, os.listdir(place.folder))
    assert seen == set(allowed), seen
    assert resume(place, options) == (step, value)
    return count


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    root, options = Path(sys.argv[1]), SETUPS[sys.argv[2]]
    local_place("dcp", root / "start").save(10, 20, **options)
    print(json.dumps({name: sweep(root, options, s) for name, s in SCENARIOS.items()}))
