"""What the harness adds to a round trip, and how that grows with ten times the work."""

import resource
import statistics
import tempfile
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
from conformance.states.comparison import must_equal, poisoned
from conformance.states.generations import State


def generated(backend: BackendDriver, count: int) -> list[str]:
    drawn: list[str] = []

    def test(source: str) -> None:
        drawn.append(source)
        round_trip(backend, source)

    for_all(backend, test, (), recipes.tensor_states(), (count, count, count))
    return drawn


def bare_seconds(backend: BackendDriver, states: list[State]) -> float:
    bare = [(state, backend.location()) for state in states]
    started = time.perf_counter()
    for state, at in bare:
        backend.announce("saving", state)
        dcp.save(state, storage_writer=dcp.FileSystemWriter(at))
        dcp.load(state, storage_reader=dcp.FileSystemReader(at))
    return time.perf_counter() - started


def overhead(place: Workspace) -> float:
    backend, started = BackendDriver(**vars(place)), time.perf_counter()
    sources = generated(backend, 100)
    checked = time.perf_counter() - started
    return checked / bare_seconds(backend, [recipes.build(source) for source in sources])


def least_overhead(place: Workspace) -> float:
    """With only what any such test does beside the save and load: draw, build, poison, compare."""
    backend, built = BackendDriver(**vars(place)), []

    def test(source: str) -> None:
        built.append(state := recipes.build(source))
        poisoned(state)
        must_equal(recipes.build(source), state)

    started = time.perf_counter()
    for_all(backend, test, (), recipes.tensor_states(), (100, 100, 100))
    return 1 + (time.perf_counter() - started) / bare_seconds(backend, built)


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
    # With a root, both sides pay for their fsyncs, as a bare save does.
    with Session(TargetName("filesystem"), Settings(root=tempfile.gettempdir())) as session:
        session.prepare()
        ratio, floor = (
            statistics.median(session.runner.in_worker(measure).value for _ in range(5))
            for measure in (overhead, least_overhead)
        )
        print(f"generated round trip / bare one: {ratio:.2f}, floor {floor:.2f} (target 1.3)")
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
