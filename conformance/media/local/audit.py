"""Have Python's file operations ask the hook first. Those of native code go unseen."""

import ctypes
import errno
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from conformance.media.hook import Hook
from conformance.media.operations import KILL_AFTER, Effect
from conformance.process import patches

FULL, LIMIT, KILL_AT_LIMIT = "full", "limit", "kill at the limit"
FULL_DEVICE = "/dev/full"
_MOST_DESCRIPTORS = 1024
# event: its effect, and the positions of its path and of the folder that this is relative to
_EVENTS = {
    "os.mkdir": (Effect.TIDIES, 0, 2),
    "os.rename": (Effect.STORES, 1, 3),
    "os.link": (Effect.STORES, 1, 3),
    "os.symlink": (Effect.STORES, 1, 2),
    "os.remove": (Effect.TIDIES, 0, 1),
    "os.rmdir": (Effect.TIDIES, 0, 1),
}


def install(hook: Hook, root: str) -> None:
    opening = threading.local()

    def ask(verb: str, effect: Effect, path: str, flags: int = 0) -> None:
        action = hook.ask(verb, effect, path=path)
        if action in errno.errorcode.values():
            raise OSError(number := getattr(errno, action), os.strerror(number), path)
        if action == FULL:
            _fill_disk_for(path)
        elif action == KILL_AFTER:
            opening.already = True
            with suppress(OSError):
                os.open(path, flags, 0o666)
            hook.injector.kill()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            effect, position, base = _EVENTS[event]
            if (path := _resolve(arguments[position], arguments[base])).startswith(f"{root}/"):
                ask(event.removeprefix("os."), effect, path)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = _resolve(arguments[0], -1)
            # NamedTemporaryFile announces its folder, before it announces its file.
            if path.startswith(f"{root}/") and not os.path.isdir(path) and not vars(opening):
                ask("open", Effect.STORES, path, arguments[2])

    def fsync(descriptor: int) -> bool:
        if (path := _resolve("", descriptor)).startswith(f"{root}/"):
            ask("fsync", Effect.STORES, path)
        return True

    # Python's own signal() works only on the main thread.
    hook.actions[KILL_AT_LIMIT] = lambda: ctypes.CDLL(None).signal(signal.SIGXFSZ, None)
    sys.addaudithook(audit)
    patches.ask_before_fsync(fsync)
    signal.signal(signal.SIGXFSZ, lambda *_: hook.ask("SIGXFSZ", Effect.STEP))


def _resolve(path: Any, base: int | None) -> str:
    with suppress(OSError, TypeError):  # a descriptor, or a path that cannot be one
        inside = os.readlink(f"/proc/self/fd/{base}") if base is not None and base >= 0 else ""
        return os.path.abspath(os.path.join(inside, os.fsdecode(path)))
    return ""


def _fill_disk_for(path: str) -> None:
    """Once this thread has opened `path`, point that descriptor at a device that is always full."""

    def swap(_: object, event: str, __: object) -> None:
        if event in ("c_return", "c_exception"):
            sys.setprofile(None)
            for descriptor in range(3, _MOST_DESCRIPTORS):
                if _resolve("", descriptor) == os.path.realpath(path):
                    os.dup2(full, descriptor)
                    break
            os.close(full)

    full = os.open(FULL_DEVICE, os.O_WRONLY)
    sys.setprofile(swap)
