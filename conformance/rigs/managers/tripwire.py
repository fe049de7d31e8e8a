"""Have a job ask before each change to its folder, on any thread and in its child processes."""

import errno
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from conformance import scratch
from conformance.rigs import forkserver
from conformance.rigs.snapshots import without_tokens

GO, FAIL, OPEN_AND_STOP = "go", "fail", "open and stop"

# event: the positions of the path that changes, and of the folder that it is relative to
_EVENTS = {
    "os.mkdir": (0, 2),
    "os.rename": (1, 3),
    "os.link": (1, 3),
    "os.symlink": (1, 2),
    "os.remove": (0, 1),
    "os.rmdir": (0, 1),
}


@dataclass(frozen=True)
class Change:
    verb: str  # "open" (for writing), "opened", or an audit event without its "os."
    name: str
    rank: int
    pid: int
    in_child: bool
    on_caller: bool  # on the thread that calls the manager


def install(address: str, folder: str, rank: int) -> None:
    """Call it in the job. Forked children inherit it; native code goes unseen."""
    caller = (os.getpid(), threading.get_ident())
    asking = threading.local()

    def ask(verb: str, path: str) -> str:
        here = (os.getpid(), threading.get_ident())
        name = without_tokens(os.path.relpath(path, folder))
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(address)
            with Connection(line.detach()) as harness:
                harness.send(
                    Change(verb, name, rank, here[0], here[0] != caller[0], here == caller)
                )
                return str(harness.recv())

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            path = _resolve(*(arguments[position] for position in _EVENTS[event]))
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            path = _resolve(arguments[0], None)
        else:
            return
        if not f"{path}/".startswith(f"{folder}/") or getattr(asking, "already", False):
            return
        answer = ask(event.removeprefix("os."), path)
        if answer == FAIL:
            raise OSError(errno.EIO, os.strerror(errno.EIO), path)
        if answer == OPEN_AND_STOP:
            asking.already = True
            with suppress(OSError):
                os.open(path, arguments[2], 0o666)
            ask("opened", path)

    sys.addaudithook(audit)


def _resolve(path: Any, relative_to: int | None) -> str:
    if isinstance(path, int):
        return ""
    base = ""
    if relative_to is not None and relative_to >= 0:
        with suppress(OSError):
            base = os.readlink(f"/proc/self/fd/{relative_to}")
    return os.path.abspath(os.path.join(base, os.fsdecode(path)))


class Tripwire:
    """The harness's end. `decide` runs on a thread for each change, and may block."""

    def __init__(self, address: str, decide: Callable[[Change], str]) -> None:
        self._address, self._decide = address, decide
        self._listener = forkserver.listen(address)
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with socket.socket(socket.AF_UNIX) as wake:
            wake.connect(self._address)
        scratch.remove(self._address)

    def _accept(self) -> None:
        with self._listener:
            while True:
                job = Connection(self._listener.accept()[0].detach())
                if self._closed:
                    job.close()
                    return
                threading.Thread(target=self._answer, args=(job,), daemon=True).start()

    def _answer(self, job: Connection) -> None:
        with job, suppress(EOFError, OSError):
            job.send(self._decide(job.recv()))
