"""Saves and loads under faults on the wire."""

import gc
from collections.abc import Iterator

from conformance import profiles
from conformance.adapter import Location
from conformance.checks.crash.interrupted import raises_or_is_exact, whole_or_absent
from conformance.checks.s3 import s3_check
from conformance.drivers.backend import BackendDriver
from conformance.faults.errors import failed_requests, failed_writes
from conformance.faults.loads import Load
from conformance.faults.saves import LiveSave, Reloaded
from conformance.faults.scenario import CleanRun, clean_run
from conformance.faults.sweep import Trial, sweep
from conformance.findings import NotRun, require
from conformance.media.operations import RAISE, Fault
from conformance.process.gates import eventually
from conformance.results import Restart

_ABORT_SECONDS = 3  # a native client aborts in the background
_TRANSIENT = ("500", "503", "reset", "lost-response")


class WireSave(LiveSave):
    """Of a large save, only the requests of its multipart upload are of interest."""

    fails_reads = True

    def wants(self, fault: Fault) -> bool:
        fits = not self.kibibytes or fault.action == RAISE or "Upload" in str(fault.operation)
        return fits and super().wants(fault)

    def is_in_parts(self) -> bool:
        return any("Upload" in each.verb for each in clean_run(self).operations)


class CountedUpload(WireSave):
    """The action returns how many uploads it has left open."""

    fails_reads = False

    @property
    def title(self) -> str:
        return f"{super().title}, with its uploads counted"

    def act(self, folder: Location, fault: Fault | None) -> int:
        self.try_act(folder, fault)
        gc.collect()
        eventually(lambda: not self.driver.medium.open_uploads(folder), _ABORT_SECONDS)
        return self.driver.medium.open_uploads(folder)

    def restart(self, folder: Location) -> Reloaded:
        return Reloaded(Restart.NEW)  # what it left is not in question

    def verify(self, clean: CleanRun) -> None:
        require(not clean.value, "The save returned, and an upload stayed open.")


def uploads(backend: BackendDriver, always: bool = False) -> Iterator[WireSave]:
    """A small save; and unless that is one, the smallest that is uploaded in parts."""
    tries_large = always or backend.amount(profiles.FAULTS_IN_MULTIPART_SAVES)
    for mebibytes in (0, 9, 17, 65) if tries_large else (0,):
        upload = WireSave(backend, kibibytes=mebibytes << 10)
        if (in_parts := upload.is_in_parts()) or not mebibytes:
            yield upload
        if in_parts:
            return


@s3_check(
    "s3.save-under-faults",
    likely="An error is swallowed, or a retry sends a body that has already been read to its end.",
    shares="wire",
    extends=["distributed.save-error-reaches-all", "crash.failed-write-is-reported"],
    kills=True,
)
def save_under_faults(backend: BackendDriver) -> None:
    """Whichever request of a save fails, the save raises or is whole.

    Each request meets a lasting 403, and a one-off 500, 503 SlowDown, reset and lost response.
    Those for which S3 does so also get a 200 with an error in its body.
    """
    sweep(uploads(backend), failed_requests, rule=whole_or_absent)


@s3_check(
    "s3.load-under-faults",
    likely="An error or a short body is taken for data, or for an item that need not be loaded.",
    shares="wire",
    reading=True,
    extends=["protocol.read-errors-are-raised"],
    kills=True,
)
def load_under_faults(backend: BackendDriver) -> None:
    """Whichever request of a load fails, the load raises or is exact, and harms nothing.

    Each request meets the faults of a save, and a body that breaks off halfway.
    """
    sweep([Load(backend)], failed_requests, rule=raises_or_is_exact)


@s3_check(
    "s3.transient-errors-are-retried",
    likely="Retries are off or leave out some requests, or a retried request is not idempotent.",
    guarantee="retries-transient-errors",
    shares="wire",
    kills=True,
)
def transient_errors_are_retried(backend: BackendDriver) -> None:
    """A save or a load succeeds despite one 500, 503, reset or lost response at any request."""

    def rule(trial: Trial[Reloaded]) -> None:
        if trial.attempt.error:
            raise trial.attempt.error
        (trial.attempt.value or trial.restart).must_be(Restart.NEW)

    def is_transient(trial: Trial[Reloaded]) -> bool:
        return bool(trial.state.fault and trial.state.fault.action in _TRANSIENT)

    sweep([*uploads(backend), Load(backend)], failed_requests, rule=rule, where=is_transient)


@s3_check(
    "s3.uploads-are-aborted",
    likely="A multipart upload is not aborted when its save fails, so its parts are still billed.",
    guarantee="leaves-no-uploads",
    shares="wire",
    kills=True,
)
def uploads_are_aborted(backend: BackendDriver) -> None:
    """A save leaves no multipart upload open, whether it returns or raises."""

    def rule(trial: Trial[Reloaded]) -> None:
        require(not trial.attempt.value, "Afterwards, an upload stayed open.")

    *_, largest = uploads(backend, always=True)
    if not largest.is_in_parts():
        raise NotRun("No save of up to 65 MiB made a multipart upload, so none could stay open.")
    sweep([CountedUpload(backend, kibibytes=largest.kibibytes)], failed_writes, rule=rule)
