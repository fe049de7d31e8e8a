"""The portable tier: copy a folder after each call into C code that changed it.

It needs no privilege and no program, but sees one native call as a single step.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from conformance.adapter import Location
from conformance.media.local.folder import Folder
from conformance.media.snapshots import Recording, Snapshot, Step, Stored, tears
from conformance.process.jobs import Job

_PURE_MODULES = frozenset(["builtins", "sys", "time", "math", "_abc", "_operator", "_struct"])
_PURE_OWNERS = (str, bytes, bytearray, dict, list, set, frozenset, tuple, int, type)
_WRITES = frozenset(["write", "writelines", "pwrite", "writev", "flush", "close", "__exit__"])


def observe(job: Job, at: Location, action: Callable[[], object]) -> Recording:
    steps = job.do(lambda: steps_of(Folder(at.uri), action))
    return Recording("portable", steps, len(steps) + 1, [])


def steps_of(folder: Folder, action: Callable[[], object]) -> list[Step]:
    observer = _Observer(folder)
    threading.setprofile(observer.event)
    sys.setprofile(observer.event)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    observer.look("the save returns", tear=False)
    observer.active = False
    return observer.steps


class _Observer:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.steps: list[Step] = []
        self.active = True
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._marks = self._mark()
        self._now = folder.snapshot()

    def event(self, frame: FrameType, event: str, function: Any) -> None:
        if not event.startswith("c_") or not self.active:
            return
        name, module = function.__name__, getattr(function, "__module__", None)
        owner = getattr(function, "__self__", None)
        if module in _PURE_MODULES or isinstance(owner, _PURE_OWNERS) or os.getpid() != self._pid:
            return
        writes = name in _WRITES and (module == "posix" or type(owner).__module__ == "_io")
        if event != "c_call":
            self.look(name, tear=writes)
        elif writes:
            self.look("native code", tear=False)

    def look(self, cause: str, tear: bool) -> None:
        with self._lock:
            if (marks := self._mark()) == self._marks:
                return
            snapshot = self.folder.snapshot()
            if self._mark() != marks:
                return  # another thread is changing it; a copy made meanwhile never existed
            changed = sorted(
                k for k in {*snapshot, *self._now} if snapshot.get(k) != self._now.get(k)
            )
            if changed:
                label = f"{cause}: {', '.join(_told(name, snapshot) for name in changed[:3])}"
                if tear and len(changed) == 1:
                    self._tear(label, changed[0], snapshot, marks)
                self.steps.append(Step(label, snapshot))
            self._marks, self._now = marks, snapshot

    def _tear(self, label: str, name: str, snapshot: Snapshot, marks: dict[str, Any]) -> None:
        if name not in marks or self._marks.get(name, [None])[0] != marks[name][0]:
            return  # another file has taken the name, which is a rename and cannot tear
        old, new = self._now[name].data, snapshot[name].data
        if not new.startswith(old) and (len(new) < len(old) or threading.active_count() > 1):
            return
        start = next((i for i, byte in enumerate(old) if byte != new[i]), len(old))
        for cut in tears(start, len(new) - start):
            torn = {**snapshot, name: Stored(new[: start + cut] + old[start + cut :])}
            self.steps.append(Step(f"{label}, torn after {cut} bytes", torn, torn=True))

    def _mark(self) -> dict[str, tuple[int, int, int]]:
        return {n: (s.st_ino, s.st_size, s.st_mtime_ns) for n, s in self.folder.walk()}


def _told(name: str, snapshot: Snapshot) -> str:
    if name not in snapshot:
        return f"{name} is gone"
    return f"{name} has {len(snapshot[name].data)} bytes" if snapshot[name].kind == "file" else name
