"""A fork gives what a fresh interpreter would, or else the job imports the target for itself."""

import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import islice

import pytest

from conformance.checks import catalogue
from tests.checks.test_planted import is_costly
from tests.planted import all_faults

SOURCE = """
import os
{}
os.environ["IMPORTED_IN"] = os.readlink("/proc/self")
from tests.misbehaving import doing
target = doing(lambda: {})
"""
# what an import does: (its source, a use of that in each save, what the report says that it left)
LEAVES = {
    "a thread pool": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "(pool := ThreadPoolExecutor(1)).submit(int).result()",
        "pool.submit(int).result()",
        "a thread",
    ),
    "an event loop": (
        "import asyncio, threading\nloop = asyncio.new_event_loop()\n"
        "threading.Thread(target=loop.run_forever, daemon=True).start()",
        "asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()",
        "a thread",
    ),
    "a process pool": (
        "from concurrent.futures import ProcessPoolExecutor\npool = ProcessPoolExecutor(1)",
        "pool.submit(int).result()",
        "an open file or pipe",
    ),
    "a helper": ("import subprocess\nhelper = subprocess.Popen(['sleep', '99'])", "0", "a child"),
    "a socket": ("import socket\nends = socket.socketpair()", "ends[0].send(b'x')", "a socket"),
    "a lock": ("import multiprocessing\nlock = multiprocessing.Lock()", "0", "shared memory"),
    "an exit handler": ("from atexit import register\nregister(print)", "0", "an exit handler"),
    "a staging folder": (
        "import tempfile\nfolder = tempfile.TemporaryDirectory()",
        "os.listdir(folder.name)",
        "an exit handler",
    ),
    "an id": ("import uuid\nNAME = uuid.uuid4().hex", "0", "a random value"),
    "a time stamp": ("from datetime import datetime\nNAME = datetime.now()", "0", "the time"),
}


def imported_for_itself():
    return os.environ["IMPORTED_IN"] == str(os.getpid())


def target_in(folder, source, use="0"):
    (folder / "mine.py").write_text(SOURCE.format(source, use))
    return f"{folder}/mine.py:target"


def who_imports(workspace):
    """The check's own process, a job of one process, and each rank of another."""
    alone = workspace.in_new_process(imported_for_itself)
    return imported_for_itself(), alone, *workspace.ranks(2, imported_for_itself)


@pytest.mark.parametrize("kind", LEAVES)
def test_no_job_is_forked_after_an_import_that_leaves_something(open_runner, tmp_path, kind):
    source, use, left = LEAVES[kind]
    with open_runner(target_in(tmp_path, source, use), timeout=10) as runner:
        assert left in runner.inspect()["start"]
        assert runner.in_worker(who_imports).value == (True, True, True, True)
        assert runner.run(catalogue()["protocol.overwrite"].info).status == "pass"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import logging, certifi\nlog = logging.getLogger('mine')", (False, False, False, False)),
        ("RANK = int(os.environ.get('RANK', 0))", (False, False, True, True)),
        ("from os import getenv\nMANY = getenv('WORLD_SIZE')", (False, False, True, True)),
        ("JOB = 'SLURM_JOB_ID' in os.environ", (False, True, True, True)),
        ("SETTINGS = dict(os.environ)", (False, True, True, True)),
    ],
)
def test_a_job_imports_for_itself_if_it_would_read_other_values(
    open_runner, tmp_path, source, expected
):
    with open_runner(target_in(tmp_path, source)) as runner:
        assert runner.in_worker(who_imports).value == expected


def test_what_an_import_puts_in_tmpdir_outlasts_a_power_loss(run_checks, tmp_path):
    check = "crash.survives-power-loss"
    target = target_in(tmp_path, *LEAVES["a staging folder"][:2])
    result = run_checks(target, check, profile="quick")[check]
    assert result.status in ("pass", "not-run"), result.message


def test_a_rank_whose_import_raises_fails_its_check(run_checks, tmp_path):
    check, source = "distributed.per-rank-state", "assert os.getenv('RANK') != '1', 'not on 1'"
    result = run_checks(target_in(tmp_path, source), check)[check]
    assert (result.status, "not on 1" in result.message) == ("fail", True), result


def test_a_fresh_start_is_a_new_interpreter_in_the_same_sandbox(open_runner, tmp_path):
    def look(_):
        return imported_for_itself(), "process.workers" in sys.orig_argv[-1], os.access(tmp_path, 2)

    with open_runner(target_in(tmp_path, ""), start="fresh") as runner:
        evidence = runner.in_worker(look)
        assert evidence.value == (True, True, runner.description.sandbox != "namespaces")


def test_a_failure_that_was_seen_once_stands(run_checks, tmp_path):
    source = LEAVES["a thread pool"][0]
    use = f"os.path.exists(seen := {str(tmp_path / 'seen')!r}) or (os.mkdir(seen), 1 / 0)"
    check, target = "roundtrip.smoke-test", target_in(tmp_path, source, use)
    result = run_checks(target, check, writable=(str(tmp_path),), scripts=True)[check]
    assert (result.status, "ZeroDivisionError" in result.message) == ("fail", True)
    assert not result.reproducer


CORRECT = [
    "drafts:backend",
    "mapped:backend",
    "objects:backend",
    "pooled:backend",
    "sqlite:backend",
]
EVERY = int(os.environ.get("FRESH_EVERY", 0))


def sample():
    """Each job costs seconds, so by default each correct backend gets one check without a sweep.

    With FRESH_EVERY=N they get all, in the quick profile, and every Nth planted fault is tried.
    """
    chooser, faults = random.Random(0), all_faults()
    plain = ["protocol.overwrite", "distributed.per-rank-state", "async.returns-before-write"]
    for number, name in enumerate(CORRECT):
        yield f"tests.correct.{name}", "*" if EVERY else plain[number % 3], "quick", 30
    cheap = (each for each in chooser.sample(faults, len(faults)) if not is_costly(each.check))
    for fault in faults[::EVERY] if EVERY else islice(cheap, 6):
        yield fault.target, fault.check, "default", fault.timeout
    yield "tests.planted.crash:MetadataBeforeData.local", "crash.commit-is-last", "quick", 30


@pytest.mark.slow
@pytest.mark.parametrize(("target", "only", "profile", "timeout"), list(sample()))
def test_forked_and_fresh_starts_give_the_same_statuses(run_checks, target, only, profile, timeout):
    def statuses(start):
        results = run_checks(target, only, start=start, profile=profile, timeout=timeout)
        return {id: (result.status, result.outcome) for id, result in results.items()}

    forked = statuses("auto")
    assert statuses("fresh") == forked
    assert ("error", None) not in forked.values()


def inherited():
    return os.umask(0), os.environ.get("ADDED"), os.environ.get("PATH")


def inherited_by_a_spawn():
    os.umask(0o027)
    os.environ["ADDED"] = "x" * 100_000
    del os.environ["PATH"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(inherited).result()


@pytest.mark.parametrize("standby", [False, True])
def test_a_spawn_inherits_the_environment_and_the_umask_of_the_moment(open_runner, standby):
    def in_a_job(workspace):
        with workspace.start(watched=True, spawns=standby) as job:
            return job.do(inherited_by_a_spawn)

    with open_runner("filesystem") as runner:
        assert runner.in_worker(in_a_job).value == (0o027, "x" * 100_000, None)
