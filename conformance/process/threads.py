"""Bring back, after a fork, the threads that a target started when it was imported.

Each starts anew from its target function, which suits the loops that such threads run: a pool's
worker, a queue's consumer, a heartbeat.
"""

import sys
import threading
import traceback
from typing import Any

_noted: list[threading.Thread] = []
_waited_for: list[Any] = []


def can_be_revived() -> bool:
    """An event loop cannot: all forks would share its descriptors."""
    return not any(frame.f_code.co_name == "run_forever" for frame in _frames())


def note() -> None:
    """Call it just before the fork."""
    _noted[:] = [each for each in threading.enumerate() if each is not threading.current_thread()]
    wait = threading.Condition.wait.__code__
    _waited_for[:] = [f.f_locals["self"] for f in _frames() if f.f_code is wait] if _noted else []


def revive() -> None:
    for condition in _waited_for:
        condition._waiters.clear()  # else the first notify() would go to a thread that is gone
    for thread in _noted:
        if "_target" in (was := dict(vars(thread))):
            options = {"args": was["_args"], "kwargs": was["_kwargs"], "daemon": thread.daemon}
            threading.Thread.__init__(thread, None, was["_target"], thread.name, **options)
            threading.Thread.start(thread)


def _frames() -> list[Any]:
    tops = sys._current_frames().values()
    return [frame for top in tops for frame, _ in traceback.walk_stack(top)]
