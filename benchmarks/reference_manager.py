"""Time and extra memory of the reference manager, against dcp.save and dcp.load.

torch's side is FileSystemWriter and FileSystemReader, and syncs its files too. Rounds alternate
between the sides, and a ratio is the median of the rounds' ratios. Loads come from the page cache.
Memory is the rise of the peak resident size, in a fresh process (Linux). For process mode it is
the rise, during a save, of the private memory of both processes and of the memory that they share.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.reference_backend import MIB, make_state, status_mib
from reference_impl import CheckpointManager, Config

Sizes = tuple[int, int]
OPERATIONS = ("save", "load", "load through scratch")


def make_states(sizes: Sizes) -> dict[str, Any]:
    return {"model": torch.nn.ParameterDict(make_state(*sizes)), "progress": {"step": 1}}


def timed(operation: str, side: str, states: dict[str, Any], folder: Path) -> float:
    start = time.perf_counter()
    if side == "torch":
        (dcp.save if operation == "save" else dcp.load)(states, checkpoint_id=folder)
    else:
        settings: dict[str, Any] = {"engine": side}
        if operation == "load through scratch":
            settings["load_in_place"] = False
        with CheckpointManager(Config(folder=folder, interval=1, **settings), states) as manager:
            if not (manager.save(1) if operation == "save" else manager.load()):
                raise SystemExit(f"{operation} did nothing")
    return time.perf_counter() - start


def extra_mib(operation: str, side: str, sizes: Sizes, folder: Path) -> float:
    for warming in "save", "load":  # so that imports are not counted
        timed(warming, side, make_states((1, 1)), folder.with_name(f"warm-{os.getpid()}"))
    states = make_states(sizes)
    before = status_mib("VmRSS")
    timed(operation, side, states, folder)
    return status_mib("VmHWM") - before


def held_mib() -> float:
    """Pages of the shared file count once, whether or not a process has mapped them."""
    me, total = psutil.Process(), 0.0
    for process in me, *me.children():
        status = Path(f"/proc/{process.pid}/status").read_text()
        total += int(status.partition("RssAnon:")[2].split()[0]) / 1024
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:" in os.readlink(link):
                total += link.stat().st_blocks * 512 / MIB
    return total


def process_mode_mib(side: str, sizes: Sizes, folder: Path) -> float:
    states = make_states((1, 1))
    settings: dict[str, Any] = {"engine": side, "async_mode": "process"}
    with CheckpointManager(Config(folder=folder, interval=1, **settings), states) as manager:
        manager.save(1, last_step=True)
        states.update(make_states(sizes))
        seen, done = [held_mib()], threading.Event()

        def watch() -> None:
            while not done.wait(0.005):
                seen.append(held_mib())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            manager.save(2, last_step=True)
        finally:
            done.set()
            watcher.join()
    return max(seen) - seen[0]


def in_fresh_process(measure: Callable[..., float], *arguments: Any) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--total-mib", type=int, default=256)
    parser.add_argument("--tensor-mib", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--engine", choices=["dcp", "native"], default="dcp")
    parser.add_argument("--no-memory", action="store_true", help="measure time only")
    parser.add_argument("--root", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    sizes, sides = (options.total_mib, options.tensor_mib), ("torch", options.engine)
    seconds: dict[tuple[str, str], list[float]] = {}
    print(f"torch {torch.__version__}, {sizes[0]} MiB in tensors of {sizes[1]} MiB")
    with tempfile.TemporaryDirectory(dir=options.root) as root:
        folder, states = Path(root, "run"), make_states(sizes)
        for turn in range(options.rounds):
            for side in sorted(sides, reverse=turn % 2 == 1):
                for operation in OPERATIONS:
                    taken = timed(operation, side, states, folder)
                    seconds.setdefault((operation, side), []).append(taken)
                shutil.rmtree(folder)
        for operation in OPERATIONS:
            theirs, ours = (seconds[operation, side] for side in sides)
            ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
            print(
                f"{operation}: {statistics.median(ratios):.2f}x torch"
                f" ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds);"
                f" {statistics.median(ours):.3f} s against {statistics.median(theirs):.3f} s"
            )
        for side in () if options.no_memory else sides:
            for operation in OPERATIONS[: 2 if side == "torch" else 3]:
                extra = in_fresh_process(extra_mib, operation, side, sizes, folder)
                print(f"{operation}, {side}: {extra:.0f} MiB of extra memory")
            shutil.rmtree(folder)
        if not options.no_memory:
            extra = in_fresh_process(process_mode_mib, options.engine, sizes, folder)
            print(f"process mode: {extra:.0f} MiB, or {extra / sizes[0]:.2f} copies of the state")


if __name__ == "__main__":
    main()
