"""Damage at rest."""

from collections.abc import Iterator

from conformance.checks.crash.interrupted import never_wrong
from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.faults.damage import flipped_bits, missing_data
from conformance.faults.saves import Save
from conformance.faults.sweep import sweep


def checkpoints(backend: BackendDriver) -> Iterator[Save]:
    yield from (Save(backend, world) for world in backend.worlds(*backend.by_profile([0], [0, 2])))
    yield from backend.by_profile([], [Save(backend, kibibytes=2560)])


@check(
    "crash.missing-data-is-noticed",
    likely="A missing file is skipped, or a short read is not noticed. Compare what was read with"
    " the recorded length.",
)
def missing_data_is_noticed(backend: BackendDriver) -> None:
    """With any one stored file missing or truncated, a load raises or is still exact."""
    sweep(checkpoints(backend), missing_data, rule=never_wrong)


@check(
    "crash.corruption-is-detected",
    likely="Data or metadata has no checksum, or it is not verified on every read.",
    guarantee="detects-corruption",
)
def corruption_is_detected(backend: BackendDriver) -> None:
    """With one bit flipped in any stored file, a load raises or is still exact.

    Bits are flipped inside each tensor that can be found in the file, and at even spacing. One
    tensor has 2.5 MiB, so that a checksum of only some of its blocks is found out.
    """
    sweep(checkpoints(backend), flipped_bits, rule=never_wrong)
