"""Have Python's file operations ask the hook first. Those of native code go unseen."""

import ctypes
import errno
import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from typing import Any

from conformance.media.hook import Hook
from conformance.media.operations import KILL_AFTER, Effect
from conformance.process import patches

LIMIT, LIMIT_ONCE, KILL_AT_LIMIT = "limit", "limit once", "kill at the limit"
FULL, UNREADABLE = "/dev/full", "/proc/self/mem"  # these actions put that file in a file's place
_OPENING = ("open", "os.listdir", "os.scandir")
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
    opening, dropped = threading.local(), set[object]()

    def ask(verb: str, effect: Effect, path: str, flags: int = 0) -> None:
        action = hook.ask(verb, effect, path=path)
        if action in errno.errorcode.values():
            raise OSError(number := getattr(errno, action), os.strerror(number), path)
        if action in (FULL, UNREADABLE):
            _swap_once_open(path, action)
        elif action == KILL_AFTER:
            opening.already = True
            with suppress(OSError):
                os.open(path, flags, 0o666)
            hook.injector.kill()

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if hook.muted and event != "open":
            return
        if event in _EVENTS:
            effect, position, base = _EVENTS[event]
            if (path := _resolve(arguments[position], arguments[base])).startswith(f"{root}/"):
                ask(event.removeprefix("os."), effect, path)
        elif event in _OPENING and (path := _resolve(arguments[0], -1)).startswith(f"{root}/"):
            if event != "open":
                ask("list", Effect.READS, path)
            # NamedTemporaryFile announces its folder, before it announces its file.
            elif not os.path.isdir(path) and not vars(opening):
                writes = arguments[2] & (os.O_WRONLY | os.O_RDWR)
                verb, effect = ("open", Effect.STORES) if writes else ("read", Effect.READS)
                ask(verb, effect, path, arguments[2])

    def fsync(descriptor: int) -> bool:
        """As on Linux, a failed one drops the data, so that trying again stores nothing."""
        if not (path := _resolve("", descriptor)).startswith(f"{root}/"):
            return True
        status = os.fstat(descriptor)
        version = (status.st_ino, status.st_size, status.st_mtime_ns)
        try:
            ask("fsync", Effect.STORES, path)
        except OSError:
            dropped.update([version] * stat.S_ISREG(status.st_mode))
            raise
        return version not in dropped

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


def _swap_once_open(path: str, device: str) -> None:
    """Once this thread has opened `path`, point that descriptor at a device that always fails."""

    def swap(_: object, event: str, __: object) -> None:
        """At the first event that finds it open: the next may be the return of the only write."""
        opened = [n for n in map(int, os.listdir("/proc/self/fd")) if _resolve("", n) == real]
        if opened:
            os.dup2(failing, max(opened))
        if opened or event in ("c_return", "c_exception"):
            sys.setprofile(None)
            os.close(failing)

    real = os.path.realpath(path)
    failing = os.open(device, os.O_WRONLY if device == FULL else os.O_RDONLY)
    sys.setprofile(swap)
