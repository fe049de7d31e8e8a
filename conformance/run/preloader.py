"""A fork server that imports torch once. The first starts a second, and cleans up after the run.

The second is another interpreter, with another hash seed, and stands for another host.
"""

import atexit
import ctypes
import faulthandler
import gc
import logging
import os
import resource
import signal
import socket
import sys
import warnings

from conformance import scratch
from conformance.process import daemons, forkserver, linux, patches, workers

_LARGE = ("torch", "torchgen", "sympy", "mpmath", "numpy", "hypothesis", "botocore")
_started: list[object] = []


def main(listeners: list[int], made: list[tuple[str, int, int]], log: str) -> None:
    listener, *others = listeners
    if others:
        with open(log, "ab") as output:
            env = {**os.environ, "PYTHONHASHSEED": "1"}
            _started.append(daemons.start(__name__, [others, made, log], output, env, others))
        os.close(*others)
    folders = [scratch.Scratch(*each).hold() for each in made]
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    linux.adopt_orphans()
    for polite in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(polite, lambda *_: sys.exit(1))
    channel = None
    try:
        _warm_up(runs_checks=bool(others))
        channel = forkserver.serve(socket.socket(fileno=listener), lifeline)
    except Exception:
        logging.disable(logging.NOTSET)
        logging.exception("The fork server failed")
        os.close(listener)
        os.read(lifeline, 1)  # the folders hold this log, which the run has yet to read
    finally:
        if channel is None:
            daemons.kill_descendants()
            for folder in folders:
                folder.remove()
            scratch.remove_shared_memory(os.getpid())
            os._exit(0)
    for polite in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(polite, signal.SIG_DFL)
    workers.work(channel)


def _spare_teardown(modules: list[object]) -> None:
    """At a worker's normal exit, leave torch's modules be: only the backend's objects matter.

    Freeing them would copy every page that the worker shares with this server.
    """
    for name in [name for name in sys.modules if name.partition(".")[0] in _LARGE]:
        modules.append(sys.modules.pop(name))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))


def _warm_up(runs_checks: bool) -> None:
    """Do once what every worker would otherwise do for itself."""
    gc.disable()
    atexit.register(_spare_teardown, [])  # the first to register runs last
    from conformance.run import inside

    inside.warm_up(runs_checks)
    patches.skip_finalizers_so_far()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    gc.freeze()  # else each worker's first collection copies every page that holds an object
    gc.enable()
    linux.use_huge_pages()
