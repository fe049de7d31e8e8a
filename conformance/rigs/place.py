"""What one check is given to work in."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.adapter import Location
from conformance.rigs.workers import Pool


@dataclass(frozen=True)
class Place:
    pool: Pool
    profile: str
    seed: int
    limits: tuple[str, ...]
    area: Location  # on the target's medium; emptied after the check
    shared_area: Location  # the same for all checks of this process, one after another
    private: str  # a local folder that the target never sees
    shared_private: str
    temporary: str  # the target's TMPDIR
    forget: Callable[[], None]  # takes the target's temporary files and caches away
    gateway: str | None = None  # the address of the S3 proxy's controls
