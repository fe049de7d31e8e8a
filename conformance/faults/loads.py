"""The scenarios in which a backend loads."""

from dataclasses import replace

from conformance import profiles
from conformance.adapter import Location
from conformance.drivers.attempts import Attempt
from conformance.faults.saves import LOCATION, Reloaded, Save
from conformance.faults.scenario import CleanRun
from conformance.findings import Violation, raised, require
from conformance.media.operations import Fault
from conformance.process import channel
from conformance.results import Outcome, Restart
from conformance.states.comparison import differing, fates, must_equal, poisoned
from conformance.states.shards import sharded


class Load(Save):
    """A load, in a new process each time, where no cache can spare it a request."""

    fails_reads = only_reads = True

    @property
    def title(self) -> str:
        return f"a load on {self.world} ranks" if self.world else "a load"

    def prepare(self, folder: Location) -> None:
        def overwrites() -> bool:
            self.driver.save(self.state(1), at := self.driver.location())
            return self.driver.try_save(self.new, at) is None

        if self.driver.remembered("overwrites", overwrites):  # for a reader that falls back
            self.driver.save(self.state(1), folder / LOCATION)
        self.driver.save(self.new, folder / LOCATION)

    def wants(self, fault: Fault) -> bool:
        if fault.rare:
            return fault.action == "truncated" or self.driver.amount(profiles.TRIES_EVERY_FAULT)
        return fault.rank is not None or super().wants(fault)

    def act(self, folder: Location, fault: Fault | None) -> Attempt:
        if (error := self.driver.try_load(target := poisoned(self.new), folder / LOCATION)) is None:
            wrong = fates(target, self.new, None) if differing(self.new, target) else {}
            got = Restart.WRONG if wrong else Restart.NEW
            story = "The load returned wrong data without an error."
            return Attempt(value=Reloaded(got, True, story, wrong))
        refusal = raised(Outcome.REFUSED, "The load", error)
        return Attempt(refusal, Reloaded(Restart.UNLOADABLE, True, str(refusal), {}, refusal.error))

    def verify(self, clean: CleanRun) -> None:
        clean.value.must_be(Restart.NEW)


class LoadOnRanks(Load):
    """All ranks load everything, and one of them meets the error."""

    @property
    def all_ranks_must_raise(self) -> bool:
        return not self.driver.adapter.load  # only dcp's own promises to raise on every rank

    def act(self, folder: Location, fault: Fault | None) -> Attempt:
        try:
            reader = self.driver.reader(folder / LOCATION)
        except Violation as refusal:  # a constructor may read, before the ranks have met
            return Attempt(replace(refusal), early=True)
        if (error := self.driver.try_load(target := poisoned(self.new), None, reader)) is not None:
            channel.doing("cleaning up after a load")
            return Attempt(raised(Outcome.REFUSED, "The load", error))
        must_equal(self.new, target)
        return Attempt()

    def verify(self, clean: CleanRun) -> None:
        """`act` has compared what each rank loaded."""

    def wants(self, fault: Fault) -> bool:
        """Only lasting errors. If one rank's first `read_metadata` fails and its second does not,
        torch takes the checkpoint for that rank's own, and leaves the others waiting."""
        is_last_rank = fault.rank == self.world - 1 and fault.action == "EIO"
        return fault.may_hit_a_read and fault.lasting and (is_last_rank or fault.rank is None)

    def most(self, what: str) -> int:
        return self.driver.amount(profiles.READ_ERRORS_ON_RANKS)


class SaveAndLoadOnRanks(Save):
    """After the save each rank loads only its own shards, so a damaged file may hit just one."""

    def restart(self, folder: Location) -> Reloaded:
        at = folder / LOCATION
        loads = self.driver.ranks(self.world, lambda: self.reload(at, sharded(self.new)))
        raises = {each.error is not None for each in loads}
        require(len(raises) == 1, "The load raised on one rank, and returned on another.")
        return next((each for each in loads if each.got is Restart.WRONG), loads[0])
