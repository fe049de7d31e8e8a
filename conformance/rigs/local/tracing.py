"""The strace tier: record a job's system calls, and replay them on a model of its folder."""

import os
import select
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist

from conformance.findings import NotRun
from conformance.rigs import linux
from conformance.rigs.bench import Bench
from conformance.rigs.local import syscalls
from conformance.rigs.local.folder import Folder
from conformance.rigs.local.replay import HANDLERS, Replay
from conformance.rigs.snapshots import Snapshot, Step
from conformance.rigs.workers import endings

_ATTACH_SECONDS = 20
_LONGEST_WRITE = 1 << 26


@dataclass(frozen=True)
class Trace:
    steps: list[Step]
    returned: int  # how many steps had happened when the job returned
    power_losses: list[tuple[str, Snapshot]]  # what may be left if power fails just then


def trace(bench: Bench, folder: Folder, world: int, job: Callable[[], object]) -> Trace:
    """Raises NotRun if strace cannot run here, or if the replay is not to be trusted."""
    if not shutil.which("strace"):
        raise NotRun("This needs Linux and strace. Install strace, and run again.")
    go, returned, log = bench.gate(), bench.gate(), bench.private_path()
    replay = Replay(folder.path, folder.snapshot(), bench.place.temporary, os.getcwd())
    ready = [bench.gate() for _ in range(world or 1)]

    def traced() -> None:
        linux.allow_tracing()
        ready[dist.get_rank() if world else 0].open()
        go.wait()
        job()
        returned.open()

    with bench.start_ranks(world, traced) as workers:
        for _, ending in endings(workers, interrupt=lambda: all(g.is_open() for g in ready)):
            ending.result()
        with _strace([worker.pid for worker in workers], log):
            go.open()
            for _, ending in endings(workers):
                ending.result()
            for worker in workers:
                worker.close()
    found = None
    try:
        with open(log, errors="replace") as lines:
            for call in syscalls.parse(lines):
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
    return Trace(replay.steps, *found)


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
