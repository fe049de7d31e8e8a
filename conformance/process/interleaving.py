"""Order threads that no gate can reach: run one in the middle of another's I/O, or last."""

import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from conformance.process.agent import tracing

_POLL_SECONDS, _LONGEST_SECONDS = 0.001, 1.0  # the others may spin until this one goes on
# The moments at which a buffer holds data, or a file a position, that is about to be used.
_MOMENTS = {
    "c_call": {"write", "writev", "pwrite", "pwritev", "send", "sendall", "tofile"},
    "c_return": {"seek", "lseek", "readinto", "readv", "preadv", "recv_into"},
}


def _is_moment(frame: FrameType, event: str, called: Any) -> bool:
    return (
        event in _MOMENTS
        and called.__name__ in _MOMENTS[event]
        and not isinstance(getattr(called, "__self__", None), io.BytesIO)
        and frame.f_globals.get("__name__") != "multiprocessing.connection"  # the suite's messages
    )


@contextmanager
def interleaved(other: Callable[[], object], most: int, patience: float) -> Iterator[None]:
    """Pause the threads that start in this block at their I/O, and run `other` each time.

    That happens at most `most` times.

    If a run takes longer than `patience`, as behind a lock, it is the last. Errors are raised.
    """
    runs: list[Future[object]] = []
    turn, over = threading.Lock(), threading.Event()

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if over.is_set():
            sys.setprofile(None)
        elif _is_moment(frame, event, called) and turn.acquire(False):
            if len(runs) < most and not over.is_set():
                runs.append(pool.submit(other))
            if wait(runs, patience).not_done or len(runs) == most:
                over.set()
            turn.release()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # its thread starts unwatched
        threading.setprofile(watch)
        try:
            yield
        finally:
            threading.setprofile(None)
            with turn:
                over.set()
    for run in runs:
        run.result()


@contextmanager
def other_threads_last(patience: float) -> Iterator[None]:
    """Hold other threads until the block ends, or for `patience` if the block waits for them.

    A new thread is held as it starts, and an older one when it calls the target's own code.
    """
    go, caller = threading.Event(), threading.get_ident()

    def hold(*_: object) -> None:
        if threading.get_ident() != caller:
            go.wait(patience)
            go.set()

    def hold_new_thread(*_: object) -> None:
        sys.setprofile(None)
        hold()

    threading.setprofile(hold_new_thread)
    try:
        with tracing.listening(hold):
            yield
    finally:
        threading.setprofile(None)
        go.set()


def let_others_run(idle_polls: int, progress: Callable[[], int] = int) -> None:
    """Hold this thread until no other can run, and `progress` stands still, for so many polls."""
    me, idle, deadline = threading.get_native_id(), 0, time.monotonic() + _LONGEST_SECONDS
    while idle < idle_polls and time.monotonic() < deadline:
        before = progress()
        time.sleep(_POLL_SECONDS)
        others = (each for each in map(int, os.listdir("/proc/self/task")) if each != me)
        idle = 0 if any(map(_can_run, others)) or progress() != before else idle + 1


def _can_run(thread: int) -> bool:
    """Whether a thread is runnable. The kernel is asked, so that a busy machine changes nothing."""
    with suppress(OSError):
        status = Path(f"/proc/self/task/{thread}/stat").read_bytes()
        return status.rpartition(b") ")[2][:1] in (b"R", b"D")
    return False
