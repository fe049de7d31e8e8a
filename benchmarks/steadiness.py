"""Do statuses stay the same across seeds and under load? Arguments: TARGET RUNS.

Each run has another seed. They go two at a time, and each alone can keep all cores busy. The
target `async-cpu` repeats that reproduction instead, without and with spinning processes.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks.measure import run

CORES = os.cpu_count() or 1
_SPIN = "import select, sys\nwhile not select.select([sys.stdin], [], [], 0)[0]: sum(range(10**6))"


@contextmanager
def busy(cores: int) -> Iterator[None]:
    """Each spinner ends when its standard input closes."""
    with ExitStack() as stack:
        for _ in range(cores):
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", _SPIN], stdin=subprocess.PIPE)
            )
        yield


def async_cpu(runs: int) -> int:
    from conformance.commands.repro import timeline

    for load in (0, CORES):
        with busy(load):
            shown = sum(timeline()[0] for _ in range(runs))
        print(f"{load} cores kept busy: the bug showed {shown} times in {runs}")
    return 0


def statuses(target: str, runs: int) -> int:
    def with_seed(seed: int) -> object:
        seconds, _, report = run(target, "--seed", str(seed))
        others = {c["id"]: c["status"] for c in report["checks"] if c["status"] != "pass"}
        print(f"seed {seed}: {report['verdict']} in {seconds:.0f} s; {others}", flush=True)
        return tuple(others.items())

    with ThreadPoolExecutor(2) as pair:
        seen = set(pair.map(with_seed, range(runs)))
    print(f"{runs} runs of {target} gave {len(seen)} different sets of statuses")
    return len(seen) > 1


if __name__ == "__main__":
    name, count = sys.argv[1], int(sys.argv[2])
    sys.exit(async_cpu(count) if name == "async-cpu" else statuses(name, count))
