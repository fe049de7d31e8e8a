"""Spare a `multiprocessing` spawn the seconds that importing torch takes.

A standby is forked as the worker starts, so it knows nothing that the worker does later. Like a
real spawn, it inherits the environment and the umask of the moment. The spawn protocol itself runs
unchanged: all else that the child is to know still has to be pickled.
"""

import fcntl
import os
import socket
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from conformance.process import patches


def prepare_standby() -> None:
    """Fork a process that waits to be used as a spawn.

    The next spawn of this process takes over the standby; later ones start cold.
    """
    ours, theirs = socket.socketpair()
    if (standby := os.fork()) == 0:
        try:
            ours.close()
            _stand_by(theirs)
        finally:
            os._exit(0)
    theirs.close()

    def take_over(program: str, descriptors: Sequence[int]) -> int:
        os.umask(umask := os.umask(0o022))  # reading it takes setting it
        socket.send_fds(ours, [b"."], descriptors)
        with Connection(ours.detach()) as line:
            line.send((program, descriptors, dict(os.environ), umask))
        return standby

    patches.divert_next_spawn(take_over)


def _stand_by(theirs: socket.socket) -> None:
    is_wanted, received, _, _ = socket.recv_fds(theirs, 1, 64)
    if not is_wanted:
        return
    with Connection(theirs.detach()) as line:
        program, numbers, environment, umask = line.recv()
    os.environ.clear()
    os.environ.update(environment)
    os.umask(umask)
    parked = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(parked, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(program, {})
