"""Every change that the suite makes to code that is not its own, each with its reason.

They last for the life of a fork server or a worker, and reach the user's own process only under
--debug.
"""

import asyncio
import copyreg
import errno
import fcntl
import multiprocessing
import os
import stat
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import util
from pathlib import Path
from traceback import FrameSummary
from typing import Any
from unittest.mock import patch

_SHORT_SECONDS = 0.02
_SKEW_SECONDS = 300


def shorten_back_off(is_failing: Callable[[], bool], most: float) -> Callable[[], None]:
    """Cut pauses short while an injected error is being retried, to keep a run short.

    The number of attempts stays. Beyond `most` seconds they are real, so that waiting for minutes
    is still a hang. Returns a function that starts that count anew.
    """
    sleep, async_sleep, asked = time.sleep, asyncio.sleep, list[float]()

    def shortened(seconds: float) -> float:
        if seconds <= _SHORT_SECONDS or sum(asked) + seconds > most or not is_failing():
            return seconds
        asked.append(seconds)
        return max(_SHORT_SECONDS, seconds / 500)

    async def shorter(delay: float, result: Any = None) -> Any:
        return await async_sleep(shortened(delay), result)

    patch.object(time, "sleep", lambda seconds: sleep(shortened(seconds))).start()
    patch.object(asyncio, "sleep", shorter).start()
    return asked.clear


def spare_the_disk() -> None:
    """Leave out fsyncs of files and folders, unless strace is there to see them.

    No kill can tell the difference, and power loss is played on a model of the disk. A call
    that would raise is still made.
    """

    def is_needed(descriptor: int) -> bool:
        with suppress(OSError):
            plain = stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
            if plain and not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_PATH:
                return b"TracerPid:\t0\n" not in Path("/proc/thread-self/status").read_bytes()
        return True

    ask_before_fsync(is_needed)


def ask_before_fsync(ask: Callable[[int], bool]) -> None:
    """Unlike other file operations, it raises no audit event. If `ask` says no, it is skipped."""

    def asking(sync: Callable[[int], None]) -> Callable[[Any], None]:
        return lambda file: sync(file) if ask(getattr(file, "fileno", lambda: file)()) else None

    for name in {"fsync", "fdatasync"} & {*dir(os)}:
        patch.object(os, name, asking(getattr(os, name))).start()


def divert_next_spawn(spawn: Callable[[str, Sequence[int]], int]) -> None:
    """A spawned child would take seconds to import torch, and would have none of our hooks."""
    cold = util.spawnv_passfds

    def diverted(path: Any, arguments: Sequence[str], descriptors: Sequence[int]) -> int:
        if arguments[-1] != "--multiprocessing-fork":
            return int(cold(path, arguments, descriptors))
        patched.stop()
        return spawn(arguments[-2], descriptors)

    (patched := patch.object(util, "spawnv_passfds", diverted)).start()


def name_semaphores_by_process() -> None:
    """A kill also ends the process that would remove them, so they must be traceable."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    patch.dict(config, semprefix=f"/mp-{os.getpid()}").start()


def forget_boto3_session() -> None:
    """It has the dummy keys, and `cluster` measures throughput with the user's own."""
    patch("boto3.DEFAULT_SESSION", None).start()


def spare_dtensors_the_compiler() -> None:
    """DTensor's methods import torch._dynamo only to tell it to leave them alone.

    Nothing is compiled here, and that import would cost each rank a second. This fills the cache
    that `torch._disable_dynamo` consults; on a release without it, the import simply happens.
    """
    from torch.distributed.tensor import DTensor

    for name in ("__new__", "__init__", "__torch_dispatch__"):
        if (plain := getattr(getattr(DTensor, name), "__wrapped__", None)) is not None:
            patch.object(plain, "__dynamo_disable", plain, create=True).start()


def stand_in_for_cuda() -> None:
    """Megatron's writer waits for the GPU and names its device, even if all tensors are on CPU."""
    answers = {"synchronize": None, "set_device": None, "current_device": "cpu", "device_count": 1}
    for name, answer in answers.items():
        patch(f"torch.cuda.{name}", lambda *_, answer=answer: answer).start()


def let_errors_cross_ranks() -> None:
    """Python 3.13 keeps code objects in a traceback, and older releases of torch pickle it whole.

    One rank's error would then hang the others, whatever the backend does, and so would every
    rightful refusal (https://github.com/pytorch/pytorch/issues/174669).
    """
    copyreg.pickle(FrameSummary, lambda at: (FrameSummary, (at.filename, at.lineno, at.name)))


def keep_hypothesis_out_of_sources() -> None:
    """It draws constants from the source of every loaded module.

    That costs seconds, and would make a seed's examples depend on the backend's source code.
    """
    providers: Any = sys.modules.get("hypothesis.internal.conjecture.providers")
    if hasattr(providers, "_get_local_constants") and hasattr(providers, "_local_constants"):
        patch.object(providers, "_get_local_constants", lambda: providers._local_constants).start()


def skip_finalizers_so_far() -> None:
    """At a worker's normal exit, torch's own would take seconds to unregister its operators."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False


def pretend_another_host() -> None:
    """A job is often resumed elsewhere: under another name, with a clock that is behind.

    Only Python code is fooled, and not gRPC's, which hands its deadlines to native code as times
    of day. The name is one that resolves without a network.
    """
    now, now_ns, real = time.time, time.time_ns, os.uname()

    def behind() -> float:
        caller = sys._getframe().f_back
        is_grpc = caller is not None and caller.f_globals.get("__name__", "").startswith("grpc.")
        return now() - _SKEW_SECONDS * (not is_grpc)

    patch.object(time, "time", behind).start()
    patch.object(time, "time_ns", lambda: now_ns() - _SKEW_SECONDS * 10**9).start()
    patch.object(os, "uname", lambda: os.uname_result((real[0], "localhost", *real[2:]))).start()
    patch("socket.gethostname", lambda: "localhost").start()
    patch("platform._uname_cache", None).start()
    patch.dict(os.environ, HOSTNAME="localhost", TZ="UTC+12").start()
    time.tzset()


def mount_apart(folder: str) -> None:
    """As if `folder` were a file system of its own: nothing is renamed or linked in or out.

    On a cluster TMPDIR is one. A real mount would need privileges, or the user's shared memory.
    """
    inside = os.path.realpath(folder) + os.sep

    def refusing(move: Callable[..., None]) -> Callable[..., None]:
        def checked(src: Any, dst: Any, **options: Any) -> None:
            parents = (os.path.dirname(os.path.abspath(os.fsdecode(each))) for each in (src, dst))
            sides = {f"{os.path.realpath(each)}{os.sep}".startswith(inside) for each in parents}
            if len(sides) > 1 and not any(map(options.get, ("src_dir_fd", "dst_dir_fd"))):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV), src, None, dst)
            move(src, dst, **options)

        return checked

    for name in ("rename", "replace", "link"):
        patch.object(os, name, refusing(getattr(os, name))).start()
