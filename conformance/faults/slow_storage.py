"""One write or read lags far behind the others, so that the target's own timeouts run out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from conformance import profiles
from conformance.adapter import Location
from conformance.drivers.attempts import Attempt
from conformance.faults.loads import Load
from conformance.faults.saves import LOCATION, Save
from conformance.faults.scenario import CleanRun, Series
from conformance.media.operations import LAG, Effect, Fault
from conformance.process.agent import sleep


def lags(clean: CleanRun) -> Iterator[Series]:
    """Delay each operation that runs beside other work, and so can be overtaken.

    If none is seen to, native threads may still overtake the calling thread's first one. That is
    tried in the small scenarios.
    """
    seen = {
        replace(point, certain=point.position == 1): point.operation.background
        for point in clean.fault_points
        if point.operation and (point.effect is not Effect.STEP or point.operation.verb == "item")
    }
    fault_points = [point for point, background in seen.items() if background]
    if not fault_points and not cast(Save, clean.scenario).kibibytes:
        fault_points = list(seen)[:1]
    most = clean.driver.amount(profiles.LAGS)
    stores = sorted(
        fault_points, key=lambda point: (not point.certain, point.last and point.nth == 1)
    )
    chosen = dict.fromkeys(
        [*stores[: -(-most // 2)], *clean.driver.sample(fault_points, most // 2)]
    )
    faults = (point.with_action(LAG, "{} lagged far behind all else") for point in chosen)
    yield clean.play_series("slow storage", "In it, {}", faults)


class SlowSave(Save):
    """A new reader loads as soon as the save has returned, when the operation may still lag."""

    copyable = False

    @property
    def title(self) -> str:
        return f"{super().title} on slow storage"

    def act(self, folder: Location, fault: Fault | None) -> object:
        with sleep.timing_out(fault is not None):
            refused = super().act(folder, fault)
        return refused or (fault and self.reload(folder / LOCATION, self.new))


class SlowLoad(Load):
    copyable = False

    @property
    def title(self) -> str:
        return f"a load of {self.kibibytes >> 10} MiB" if self.kibibytes else "a small load"

    def prepare(self, folder: Location) -> None:
        self.driver.save(self.new, folder / LOCATION)

    def act(self, folder: Location, fault: Fault | None) -> Attempt:
        with sleep.timing_out(fault is not None):
            return super().act(folder, fault)
