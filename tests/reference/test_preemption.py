"""Saves that are forced, or due by a signal or by the clock."""

import os
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from reference_impl.manager import schedule
from tests.reference.places import advance, named, states_at


def test_a_forced_save_is_a_whole_step_and_is_stored_on_return(stored):
    options = {"interval": 10, "async_mode": "thread", "last_save_model_only": True}
    with stored.open(states_at(7), **options) as manager:
        assert not manager.save(7)
        assert manager.save(7, force=True)
        assert stored.resume().step == 7


@pytest.mark.parametrize("how", ["force", "last_step"])
def test_a_failed_background_save_does_not_stop_the_last_one(stored, valve, how):
    failures = [OSError("the disk is full")]

    def fail_once():
        if failures:
            raise failures.pop()

    valve.pass_through = fail_once
    manager = stored.open(states_at(2), async_mode="thread")
    with pytest.raises(OSError, match="disk is full"), manager:
        manager.save(1)
        manager.save(2, **{how: True})
    assert (stored.resume().step, stored.entries()) == (2, named(2))


def train(place, options, at_step):
    states, saved = states_at(0), []
    with place.open(states, **options) as manager:
        for step in range(1, 7):
            advance(states, step)
            at_step(step)
            if manager.save(step):
                saved.append(step)
            if manager.preempted:
                break
    return saved


def test_a_signal_to_one_rank_saves_on_all_at_one_step(launcher, stored):
    def at_step(step):
        if (step, dist.get_rank()) == (3, 1):
            signal.raise_signal(signal.SIGUSR1)

    options = {"interval": 2, "async_mode": "thread", "save_on_signals": [signal.SIGUSR1]}
    assert launcher.ranks(2, train, stored, options, at_step) == [[2, 3]] * 2
    assert stored.resume().step == 3


def test_the_handler_from_before_is_called_and_comes_back(disk):
    seen = []
    before = signal.signal(signal.SIGUSR1, mine := lambda number, _: seen.append(number))
    try:
        options = {"interval": None, "save_on_signals": [signal.SIGUSR1]}
        assert train(disk, options, lambda _: signal.raise_signal(signal.SIGUSR1)) == [1]
        assert (seen, signal.getsignal(signal.SIGUSR1)) == ([signal.SIGUSR1], mine)
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.slow
def test_process_mode_outlives_a_signal_to_all_processes(launcher, disk):
    def at_step(step):
        if step == 3:  # the child has been started, and is still importing torch
            deadline = time.monotonic() + 30
            while not psutil.Process().children():
                assert time.monotonic() < deadline
                os.sched_yield()
            os.killpg(0, signal.SIGTERM)

    options = {"interval": 2, "async_mode": "process", "save_on_signals": [signal.SIGTERM]}
    assert launcher.ranks(2, train, disk, options, at_step) == [[2, 3]] * 2
    assert (disk.resume(2).step, disk.resume().step) == (2, 3)


def test_one_ranks_clock_decides_for_all(launcher, stored):
    def run():
        clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
        schedule.time = clock

        def at_step(step):
            clock.now += 40 * dist.get_rank()

        return train(stored, {"interval": 5, "interval_seconds": 100}, at_step)

    assert launcher.ranks(2, run) == [[3, 5]] * 2
