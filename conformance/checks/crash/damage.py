"""Damage at rest."""

from collections.abc import Iterator

from conformance import profiles
from conformance.adapter import Location, takes_any_planner
from conformance.checks.crash.interrupted import never_wrong
from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.drivers.planners import Tiling
from conformance.faults.damage import flipped_bits, missing_data
from conformance.faults.saves import LOCATION, Reloaded, Save, SaveOfBytes
from conformance.faults.scenario import clean_run
from conformance.faults.sweep import Trial, sweep
from conformance.findings import Unsupported, Violation, after
from conformance.media import Feature
from conformance.results import Restart
from conformance.states.comparison import must_equal, poisoned
from conformance.states.generations import State


def checkpoints(backend: BackendDriver, raw: bool = False) -> Iterator[Save]:
    worlds = backend.worlds(0, 2) if backend.amount(profiles.REPEATS_ON_RANKS) else [0]
    yield from (Save(backend, world) for world in worlds)
    if backend.amount(profiles.DAMAGES_LARGE_FILES):
        yield Save(backend, kibibytes=2560)
    value = SaveOfBytes(backend, raw=raw)
    if backend.amount(profiles.DAMAGES_VALUES) and _loads_undamaged(value):
        yield value


def _loads_undamaged(save: Save) -> bool:
    """If it does not, the checks of round trips say so."""
    try:
        clean_run(save)
    except (Violation, Unsupported):
        return False
    return True


@check(
    "crash.missing-data-is-noticed",
    likely="A missing file is skipped, or a short read is not noticed. Compare what was read with"
    " the recorded length.",
    needs=Feature.FILES,
    shares="damage",
    reading=True,
    extends=["protocol.read-errors-are-raised"],
    kills=True,
)
def missing_data_is_noticed(backend: BackendDriver) -> None:
    """With any one stored file missing or truncated, a load raises or is still exact.

    Values are in torch's default format. Bytes in a planner's own format are not tried, and
    `FileSystemReader` hands those to the planner even if they were cut short.
    """
    sweep(checkpoints(backend), missing_data, rule=never_wrong)


@check(
    "crash.corruption-is-detected",
    likely="Data or metadata has no checksum, or it is not verified on every read.",
    guarantee="detects-corruption",
    needs=Feature.FILES,
    shares="damage",
    kills=True,
)
def corruption_is_detected(backend: BackendDriver) -> None:
    """With one bit flipped in any stored file, a load raises or is still exact.

    Bits are flipped inside each tensor or plain value that can be found in the file, and at even
    spacing. One tensor has 2.5 MiB, so that a checksum of only some of its blocks is found out.
    The value is in a planner's own format, which has no CRC-32 to fall back on. What a whole load
    refuses is also loaded in parts.
    """

    def load_in_tiles(state: State, at: Location) -> None:
        target = poisoned(state)
        if all(backend.try_load(target, at, planner=Tiling(tile)) is None for tile in range(4)):
            with after("It was loaded in parts, as for another sharding."):
                must_equal(state, target)

    def rule(trial: Trial[Reloaded]) -> None:
        never_wrong(trial)
        in_parts = takes_any_planner(backend.adapter) and not trial.scenario.world
        in_parts = in_parts and not isinstance(trial.scenario, SaveOfBytes)
        if in_parts and trial.restart.got is Restart.UNLOADABLE:
            at, state = trial.put_back() / LOCATION, trial.scenario.new
            backend.in_reader_process(lambda: load_in_tiles(state, at))

    sweep(checkpoints(backend, raw=takes_any_planner(backend.adapter)), flipped_bits, rule=rule)
