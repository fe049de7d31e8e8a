"""What a restart gets from a save that died or failed at a fresh location."""

from conformance.checks.registry import check
from conformance.drivers.backend import BackendDriver
from conformance.faults.damage import unreadable_files
from conformance.faults.errors import failed_requests, failed_writes
from conformance.faults.kills import kills
from conformance.faults.loads import Load
from conformance.faults.saves import Reloaded, failing_saves, first_saves
from conformance.faults.sweep import SHARED, UNTOUCHED, Trial, sweep
from conformance.media import Feature
from conformance.results import Restart


def never_wrong(trial: Trial[Reloaded]) -> None:
    trial.restart.must_not_be_wrong()


def committed_means_whole(trial: Trial[Reloaded]) -> None:
    if trial.restart.committed:
        trial.restart.must_be(Restart.NEW, after="The metadata could be read.")


def returned_means_whole(trial: Trial[Reloaded]) -> None:
    if trial.attempt.returned:
        trial.restart.must_be(Restart.NEW, after="save() returned all the same.")


def whole_or_absent(trial: Trial[Reloaded]) -> None:
    returned_means_whole(trial)
    committed_means_whole(trial)
    never_wrong(trial)


def raises_or_is_exact(load: Trial[Reloaded]) -> None:
    load.attempt.value.must_not_be_wrong()
    load.restart.must_be(Restart.NEW, after="The failed loads had spoilt the checkpoint.")


@check(
    "crash.new-or-nothing",
    likely="The reader takes whatever it finds for a checkpoint. Commit with one last, atomic"
    " write, and read only what that names.",
    shares=SHARED,
    kills=True,
)
def new_or_nothing(backend: BackendDriver) -> None:
    """After a crash at a fresh location, a load raises or gives exactly the new state.

    Every state that the location passes through is tried, torn writes included, and so is a
    SIGKILL of each rank at each protocol step.
    """
    sweep(first_saves(backend), kills, rule=never_wrong, timelines=True)


@check(
    "crash.commit-is-last",
    likely="The metadata is written before all data is in place, or is made up from the files"
    " that happen to be there.",
    shares=SHARED,
    extends=["crash.new-or-nothing"],
    kills=True,
)
def commit_is_last(backend: BackendDriver) -> None:
    """If the metadata of a killed save can be read, all of its data can be loaded.

    Managers pick the resume point by whether `read_metadata` succeeds.
    """
    sweep(first_saves(backend), kills, rule=committed_means_whole, timelines=True)


@check(
    "crash.failed-write-is-reported",
    likely="An error is caught, a short write is taken for a whole one, or an exception in a worker"
    " thread never reaches the future from write_data().",
    shares=SHARED,
    extends=["distributed.save-error-reaches-all"],
    kills=True,
)
def failed_write_is_reported(backend: BackendDriver) -> None:
    """A save that returns has stored every item; a failed write makes it raise on every rank.

    Each file operation fails in turn, on the calling thread and on workers: once and for good,
    with EIO, ENOSPC, EACCES, EPERM, ESTALE, EROFS and EDQUOT. The OS cuts writes short, once and
    for good, and the planner raises at each item. On S3 each write request is denied.
    """
    sweep(failing_saves(backend), failed_writes, rule=returned_means_whole)


@check(
    "crash.failed-save-commits-nothing",
    likely="A `finally`, an `__exit__` or a finalizer publishes what has been written so far.",
    shares=SHARED,
    extends=["crash.commit-is-last"],
    kills=True,
)
def failed_save_commits_nothing(backend: BackendDriver) -> None:
    """A save that raises leaves no checkpoint, or a whole one."""

    def rule(trial: Trial[Reloaded]) -> None:
        if not trial.state.attempt.returned:
            committed_means_whole(trial)
            never_wrong(trial)

    sweep(failing_saves(backend), failed_writes, rule=rule)


@check(
    "crash.failed-read-is-reported",
    likely="An error is taken for a file that is absent, so an item is skipped or an older save is"
    " read. Catch only FileNotFoundError.",
    unless=Feature.BUCKETS,
    shares="wire",
    reading=True,
    extends=["protocol.read-errors-are-raised"],
    kills=True,
)
def failed_read_is_reported(backend: BackendDriver) -> None:
    """Whichever read or listing of a load fails, the load raises or is exact, and harms nothing.

    The checkpoint has replaced an older one. Each operation fails once and for good, with EIO,
    EACCES, EPERM and ESTALE. Each file also opens, and then cannot be read. For native code,
    each file is replaced by a link that cannot be opened.
    """
    on_disk = backend.has(Feature.FOLDERS)  # where native code reads unseen
    sweep(
        [Load(backend)],
        failed_requests,
        rule=raises_or_is_exact,
        otherwise="" if on_disk else UNTOUCHED,
    )
    if on_disk:
        sweep(first_saves(backend)[:1], unreadable_files, rule=never_wrong)
