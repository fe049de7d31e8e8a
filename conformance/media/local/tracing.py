"""The strace tier: record a job's system calls, and replay them on a model of its folder."""

import os
import select
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil

from conformance.adapter import Location
from conformance.findings import NotRun
from conformance.media.local import syscalls
from conformance.media.local.folder import Folder
from conformance.media.local.replay import HANDLERS, Replay
from conformance.media.snapshots import Recording
from conformance.process import linux
from conformance.process.jobs import Job

_ATTACH_SECONDS = 20
_LONGEST_WRITE = 1 << 26


def trace(job: Job, at: Location, action: Callable[[], object]) -> Recording:
    """Raises NotRun if strace cannot run here, or if the replay is not to be trusted."""
    if not shutil.which("strace"):
        raise NotRun("This needs Linux and strace. Install strace, and run again.")
    folder, returned, log = Folder(at.uri), job.gate("returned"), f"{job.private}-trace"

    def prepare() -> tuple[str, str]:
        linux.allow_tracing()
        return os.environ["TMPDIR"], os.getcwd()

    def traced() -> None:
        action()
        returned.open()

    replay = Replay(folder.path, folder.snapshot(), *job.do(prepare))
    children = [child.pid for pid in job.pids for child in psutil.Process(pid).children()]
    with _strace([*job.pids, *children], log):
        job.on_each(traced)
        job.close()
    found, earlier = None, []
    try:
        with open(log, errors="replace") as lines:
            for call in syscalls.parse(lines):
                if not found and "sync" in call.name and replay.steps:
                    when = f"after {replay.steps[-1].operation}, and"
                    earlier += [(f"{when} {s}", left) for s, left in replay.disk.after_power_loss()]
                replay.apply(call)
                if not found and "mkdir" in call.name and returned.path in call.paths("/"):
                    found = len(replay.steps), list(replay.disk.after_power_loss())
    except (LookupError, ValueError) as error:
        raise NotRun(f"The save's system calls cannot be replayed: {error}.") from None
    if found is None or replay.disk.snapshot() != folder.snapshot():
        raise NotRun(
            "Replaying the save's system calls does not give the files that it left. strace cannot"
            " see writes through mmap, io_uring or a server."
        )
    return Recording("strace", replay.steps, *found, earlier)


@contextmanager
def _strace(pids: Sequence[int], log: str) -> Iterator[None]:
    calls = ",".join(f"?{name}" for name in HANDLERS)  # ? allows for calls that this CPU lacks
    command = ["strace", "-f", "-y", "-xx", f"-s{_LONGEST_WRITE}", f"-etrace={calls}"]
    command += ["-esignal=none", f"-o{log}", *(f"-p{pid}" for pid in pids)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env={**os.environ, "LC_ALL": "C"}
    ) as tool:
        try:
            assert tool.stderr is not None
            said = b""
            while said.count(b" attached") < len(pids):
                readable = select.select([tool.stderr], [], [], _ATTACH_SECONDS)[0]
                if not readable or not (more := os.read(tool.stderr.fileno(), 4096)):
                    raise NotRun(
                        f"strace cannot attach ({said.decode(errors='replace').strip()})."
                        " In a container, add the SYS_PTRACE capability."
                    )
                said += more
            yield
        finally:
            tool.terminate()
            try:
                tool.communicate(timeout=_ATTACH_SECONDS)
            except subprocess.TimeoutExpired:
                tool.kill()
