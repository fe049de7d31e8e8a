"""What the harness adds to a round trip, and how that grows with ten times the work."""

import resource
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

from conformance.checks.examples import for_all
from conformance.checks.roundtrip.contents import round_trip
from conformance.drivers.backend import BackendDriver
from conformance.drivers.workspace import Workspace
from conformance.run.session import Session
from conformance.settings import Settings, TargetName
from conformance.states import recipes


def generated(backend: BackendDriver, count: int) -> list[str]:
    drawn: list[str] = []

    def test(source: str) -> None:
        drawn.append(source)
        round_trip(backend, source)

    for_all(backend, test, (), recipes.tensor_states(), (count, count, count))
    return drawn


def overhead(place: Workspace) -> float:
    backend, started = BackendDriver(**vars(place)), time.perf_counter()
    sources = generated(backend, 100)
    checked = time.perf_counter() - started
    bare = [(recipes.build(source), backend.location()) for source in sources]
    started = time.perf_counter()
    for state, at in bare:
        backend.announce("saving", state)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(at))
        dcp.load(state, storage_reader=dcp.FileSystemReader(at))
    return checked / (time.perf_counter() - started)


def items(backend: BackendDriver, count: int) -> None:
    round_trip(backend, f"state = {{f'w{{i}}': values([3], i) for i in range({count})}}")


def mebibytes(backend: BackendDriver, count: int) -> None:
    round_trip(backend, recipes.recipe(recipes.noise(torch.uint8, [count << 20], 0)))


def cost(
    work: Callable[[BackendDriver, int], object], count: int, place: Workspace
) -> tuple[float, int]:
    started = time.perf_counter()
    work(BackendDriver(**vars(place)), count)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    with Session(TargetName("filesystem"), Settings()) as session:
        session.prepare()
        ratios = [session.runner.in_worker(overhead).value for _ in range(5)]
        print(f"generated round trip / bare one: {statistics.median(ratios):.2f} (target 1.3)")
        for what, work, count in (
            ("examples", generated, 20),
            ("items", items, 1100),
            ("MiB", mebibytes, 33),
        ):
            small, large = (
                min(session.runner.in_worker(partial(cost, work, n)).value for _ in range(3))
                for n in (count, 10 * count)
            )
            print(
                f"{count} to {10 * count} {what}: time x{large[0] / small[0]:.1f}, peak memory"
                f" x{large[1] / small[1]:.1f} (target 10)"
            )


if __name__ == "__main__":
    main()
