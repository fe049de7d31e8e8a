"""What the sweep does for any kind of target."""

import os
import time
from pathlib import Path

import pytest

from conformance import Manager, Storage
from conformance.media.operations import Effect, Operation, aims
from reference_impl import ReferenceWriter
from tests.misbehaving import backend
from tests.planted.managers import Plain
from tests.planted.storages import Config, Local


def link_once(folder):
    """One more operation in the clean run than in any later one, so a planned fault cannot fire."""
    if not (seen := Path(os.environ["TMPDIR"], "seen")).exists():
        seen.touch()
        os.symlink("nowhere", Path(folder, "once"))


class FickleWriter(ReferenceWriter):
    def finish(self, metadata, results):
        if self.checkpoint_id.endswith("step-10"):
            link_once(self.checkpoint_id)
        super().finish(metadata, results)


class FickleManager(Plain):
    def commit(self, folder):
        if folder.name == "ckpt_40":
            link_once(folder)
        super().commit(folder)


class FickleStorage(Local):
    def rename(self, source, target, **options):
        if "step-10" in str(target):
            link_once(source)
        super().rename(source, target, **options)


def pausing(seconds):
    class Writer(ReferenceWriter):
        def write_data(self, plan, planner):
            try:
                return super().write_data(plan, planner)
            except OSError:
                time.sleep(seconds)
                raise

    return backend(Writer)


fickle_backend = backend(FickleWriter)
fickle_manager = Manager(name="fickle", open=FickleManager)
fickle_storage = Storage(name="fickle", config=lambda at: Config(FickleStorage))
backs_off, sleeps = pausing(5), pausing(600)


@pytest.mark.parametrize(
    ("target", "check"),
    [
        ("fickle_backend", "crash.failed-write-is-reported"),
        pytest.param("fickle_manager", "manager.failed-save-is-reported", marks=pytest.mark.slow),
        pytest.param("fickle_storage", "storage.failed-save-is-reported", marks=pytest.mark.slow),
    ],
)
def test_a_fault_that_never_fires_is_not_a_pass(run_checks, target, check):
    result = run_checks(f"{__name__}:{target}", check)[check]
    assert (result.status, "never fired (symlink" in result.message) == ("not-run", True), result


@pytest.mark.parametrize(("target", "outcome"), [("backs_off", None), ("sleeps", "hang")])
def test_back_off_is_shortened_but_a_long_sleep_is_a_hang(run_checks, target, outcome):
    check = "crash.failed-write-is-reported"
    result = run_checks(f"{__name__}:{target}", check, timeout=3, profile="quick")[check]
    assert result.outcome == outcome, result.message


@pytest.mark.slow
def test_waiting_for_a_killed_child_is_a_hang_only_in_the_large_save(run_checks):
    target, check = "tests.planted.crash:WaitsForAKilledChild.local", "crash.overwrite-is-atomic"
    result = run_checks(target, check, profile="quick", timeout=6)[check]
    assert (result.outcome, "overwrite of 6 MiB" in result.message) == ("hang", True), result


def test_an_aim_finds_its_operation_by_name_and_then_by_position():
    seen = [Operation("open", Effect.STORES, name=name) for name in ("a", "b", "a")]
    by_name, by_position = aims(seen)[2].ever_looser()
    assert ([by_name.fits(each) for each in seen], by_name.nth) == ([True, False, True], 2)
    assert (all(map(by_position.fits, seen)), by_position.nth) == (True, 3)
