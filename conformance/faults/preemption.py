"""Preempt one of the target's threads at a point in its code, until no other can go on.

One preemption in the right place shows most races, and a point can be named and replayed.
"""

import dis
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple

from conformance.process.agent import tracing
from conformance.process.interleaving import let_others_run

_SHARED_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")


class Point(NamedTuple):
    file: str
    line: int
    inside: bool  # not before the line, but between its call and its store, as in `self.n += f()`

    def __str__(self) -> str:
        where = "between the call and the store in" if self.inside else "before"
        return f"{where} line {self.line} of {os.path.basename(self.file)}"


@functools.cache
def _stores_after_calls(code: CodeType) -> set[int]:
    found, has_called = set(), False
    for instruction in dis.get_instructions(code):
        has_called = instruction.opname.startswith("CALL") or (
            has_called and not instruction.starts_line
        )
        if has_called and instruction.opname in _SHARED_STORES:
            found.add(instruction.offset)
    return found


def _point(frame: FrameType, event: str) -> Point | None:
    if event == "call":
        frame.f_trace_opcodes = bool(_stores_after_calls(frame.f_code))
    is_inside = event == "opcode" and frame.f_lasti in _stores_after_calls(frame.f_code)
    if event != "line" and not is_inside:
        return None
    return Point(frame.f_code.co_filename, frame.f_lineno, is_inside)


@contextmanager
def finding_points() -> Iterator[Counter[Point]]:
    """Count how often each point is passed beside another thread.

    Empty if the target has no threads.
    """
    visits, threads = Counter[Point](), {threading.get_ident()}

    def note(frame: FrameType, event: str) -> None:
        if (point := _point(frame, event)) and threading.active_count() > 1:
            threads.add(threading.get_ident())
            visits[point] += 1

    with tracing.listening(note):
        yield visits
    if len(threads) == 1:
        visits.clear()


@dataclass
class Preemption:
    """Holds the thread that makes the `visit`th visit to `point`, until no other can go on."""

    point: Point
    visit: int
    idle_polls: int  # for so long, the other threads must all wait
    visits: list[int] = field(default_factory=list)
    events: int = 0

    @property
    def fired(self) -> bool:
        return len(self.visits) >= self.visit

    def __call__(self, frame: FrameType, event: str) -> None:
        self.events += 1
        if _point(frame, event) == self.point and not self.fired:
            self.visits.append(me := threading.get_native_id())
            if self.fired and self.visits[self.visit - 1] == me:
                let_others_run(self.idle_polls, lambda: self.events)
