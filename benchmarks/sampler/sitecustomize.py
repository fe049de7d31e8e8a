"""In every Python process of a run: tell `benchmarks.floor` what its CPU time goes to."""

import _socket  # not socket, whose import would go unmeasured
import atexit
import os
import signal
import sys
import time
from types import FrameType

_SECONDS = 0.004
_SUITE = os.environ["DCP_FLOOR_SUITE"]
_PASSES_ON = (f"{_SUITE}targets/", f"{_SUITE}drivers/hooks.py")
_TARGETS = ("/torch/distributed/", "/reference_impl/", "/concurrent/futures/", _PASSES_ON[0])
_STATES = (f"{_SUITE}states/", f"{_SUITE}checks/examples.py")
_line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
_line.connect(os.environ["DCP_FLOOR_SOCKET"])
_line.setblocking(False)
_told = [0.0]


def _part(frame: FrameType | None) -> str:
    """The innermost frame of the suite's decides, by what it has called."""
    part, called = "", "suite"
    while frame:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if function == "start_service" or file.endswith("s3/owner.py"):
            return "server"
        if function == "_find_and_load" and not part:
            called = "imports"
        elif file.startswith(_SUITE) and not file.startswith(_PASSES_ON):
            called = "states" if called == "suite" and file.startswith(_STATES) else called
            part = part or (
                "forks" if function == "fork" else "imports" if function == "<module>" else called
            )
        elif any(each in file for each in _TARGETS):
            called = "imports" if called == "imports" else "target"
        frame = frame.f_back
    return part or called


def _sample(_: int, frame: FrameType | None) -> None:
    before, _told[0] = _told[0], time.process_time()
    try:
        _line.send(f"{os.getpid()} {_part(frame)} {_told[0] - before}".encode())
    except OSError:
        _told[0] = before


def _start(caller: FrameType | None = None) -> None:
    if not (caller and caller.f_code.co_filename.endswith("subprocess.py")):  # it outlasts an exec
        _told[0] = 0
        signal.setitimer(signal.ITIMER_PROF, _SECONDS, _SECONDS)


signal.signal(signal.SIGPROF, _sample)
os.register_at_fork(after_in_child=lambda: _start(sys._getframe().f_back))
atexit.register(signal.setitimer, signal.ITIMER_PROF, 0)
_start()
