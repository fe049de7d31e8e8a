"""Two saves at once, from two jobs or from a signal handler, never leave less than was there."""

import signal
import sys
import threading
from contextlib import suppress

import pytest

from tests.reference.backends import DEADLINE
from tests.reference.places import named, states_at


@pytest.mark.parametrize("second", [20, 30, 40])
def test_a_second_job_saves_while_the_first_is_writing(stored, valve, second):
    stored.save(10)
    acknowledged = [10]
    with stored.open(states_at(30), async_mode="thread", keep_latest_k=1) as old:
        valve.hold()
        old.save(30)
        assert valve.reached.wait(DEADLINE)
        valve.pass_through = lambda: None  # only the first job is held
        with suppress(BlockingIOError):
            stored.save(second, keep_latest_k=1)
            acknowledged.append(second)
        valve.opened.set()
        with suppress(BlockingIOError):
            old.wait()
            acknowledged.append(30)
    # On a disk the first job goes on. On S3 nobody can tell that it lives, and the second does.
    assert acknowledged == [10, second if "://" in stored.folder else 30]
    assert stored.resume().step >= acknowledged[-1]
    assert stored.resume(acknowledged[-1])


def test_jobs_that_take_turns_spare_each_others_newer_steps(stored):
    with stored.open(states_at(20), keep_latest_k=1) as slow:
        slow.load()
        stored.save(30, keep_latest_k=1)
        slow.save(20)
    assert stored.entries() == named(20, 30)


@pytest.mark.parametrize("exits", [False, True])
def test_a_save_from_a_signal_handler_follows_the_one_that_it_interrupted(stored, valve, exits):
    stored.save(1)
    states, answers = states_at(2), []

    def handler(*_):
        answers.append(manager.save(3, force=True))
        if exits:
            sys.exit()

    signals = [signal.SIGUSR1]
    valve.pass_through = lambda: (
        signals and signal.pthread_kill(threading.main_thread().ident, signals.pop())
    )
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with stored.open(states, keep_latest_k=1) as manager, suppress(SystemExit):
            manager.save(2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (answers, stored.entries()) == ([False], named(3))
