"""Kills and pre-empts train.py, and checks that it ends as an uninterrupted run does.

    python survive_kills.py checkpoints
    python survive_kills.py s3://bucket/run --backend s3torchconnector

The folder must be new. Options that are not listed here go to train.py.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

TRAIN = Path(__file__).with_name("train.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
STEPS = 40
DEADLINE_SECONDS = 180
Strike = Callable[[psutil.Popen], None]


def send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill(job: psutil.Popen) -> None:
    """SIGKILL torchrun and its ranks, which are in process groups of their own."""
    with suppress(psutil.NoSuchProcess):
        send(signal.SIGKILL, [*job.children(recursive=True), job])


def terminate(job: psutil.Popen) -> None:
    """SIGTERM the last rank and its children. The first must learn of it from the manager."""
    rank = job.children()[-1]
    send(signal.SIGTERM, [rank, *rank.children(recursive=True)])


def run(
    arguments: list[str], strike: Strike | None = None, step: int = 0, delay: float = 0
) -> list[str]:
    """The job's output. `delay` says how far into the two steps after `step` to strike."""
    command = [*TORCHRUN, *RENDEZVOUS, str(TRAIN), f"--steps={STEPS}", *arguments]
    lines, times = [], []
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        watchdog = threading.Timer(DEADLINE_SECONDS, kill, [job])
        watchdog.start()
        try:
            for line in job.stdout:
                lines.append(line.strip())
                times.append(time.monotonic())
                if strike and line.startswith("step ") and int(line.split()[1]) >= step:
                    time.sleep(delay * (times[-1] - times[-3:][0]))
                    strike(job)
                    if strike is kill:
                        return lines
                    strike = None
            if job.wait() != 0 or strike:
                sys.exit(f"training ended unexpectedly, with status {job.wait()}: {lines[-3:]}")
            return lines
        finally:
            watchdog.cancel()
            kill(job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("--kills", type=int, choices=range(1, 11), default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--expect", help="the digest of an uninterrupted run, to save making one")
    options, passed_on = parser.parse_known_args()
    print(f"seed {options.seed}")
    expected = options.expect
    if expected is None:
        with tempfile.TemporaryDirectory() as folder:
            expected = run([folder])[-1].split()[1]
    print(f"uninterrupted: digest {expected}")

    chance = random.Random(options.seed)
    lines = run([options.folder, *passed_on], terminate, chance.randrange(2, 6))
    print(f"{lines[0]}; SIGTERM, and {lines[-1]}", flush=True)
    for step in sorted(chance.sample(range(12, STEPS - 8), options.kills)):
        lines = run([options.folder, *passed_on], kill, step, chance.random())
        print(f"{lines[0]}; killed after {lines[-1]}", flush=True)
    lines = run([options.folder, *passed_on])
    print(f"{lines[0]}; {lines[-1]}")
    if lines[-1] != f"digest {expected}":
        sys.exit("the runs differ")
    print("bit-identical")


if __name__ == "__main__":
    main()
