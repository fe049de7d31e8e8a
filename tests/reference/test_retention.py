import os
import shutil

import pytest

from reference_impl import CheckpointManager, ResumeError
from tests.reference.backends import DEADLINE, HalfDeleting
from tests.reference.places import advance, everywhere, local_place, named, states_at


@pytest.mark.parametrize(("keep", "kept"), [(0, [1, 9, 10]), (1, [10]), (2, [9, 10])])
def test_the_latest_steps_are_kept(place, keep, kept):
    place.save(1, 9, 10, keep_latest_k=keep)
    assert place.entries() == named(*kept)
    assert place.resume().step == 10


@everywhere
def test_nothing_is_deleted_before_the_commit(place, valve):
    place.save(1)
    with place.open(states_at(2), async_mode="thread", keep_latest_k=1) as manager:
        valve.hold()
        manager.save(2)
        assert valve.reached.wait(DEADLINE)
        assert place.resume().step == 1
        valve.opened.set()
    assert place.entries() == named(2)


@everywhere
def test_debris_takes_no_slot_and_foreign_names_are_spared(place):
    place.save(1, 2)
    foreign = ["notes.txt", "step-0", "step-01/a", "tmp_step-1/a", "step-1.bak/a", ".step-1.mine"]
    for name in *foreign, "step-3/part", "step-8/part", "step-9/deep/part":
        place.files.write(name, b"x")
    place.save(4, keep_latest_k=2)
    assert place.entries() == named(2, 3, 4, 8, 9) | {name.partition("/")[0] for name in foreign}


@pytest.mark.parametrize("error", [PermissionError, ValueError])
def test_an_unreadable_step_is_kept_and_takes_no_slot(place, error):
    class Blind(CheckpointManager):
        def checkpoint_exists(self, checkpoint_id):
            if checkpoint_id.endswith("step-3"):
                raise error("unreadable")
            return super().checkpoint_exists(checkpoint_id)

    place.save(1, 2, 3)
    place.save(4, keep_latest_k=2, cls=Blind)
    assert place.entries() == named(2, 3, 4)


def test_a_half_deleted_step_is_not_complete_and_goes_next_time(tmp_path):
    place = local_place("dcp", tmp_path)
    place.save(1, 2, keep_latest_k=1, storage=HalfDeleting())
    assert "step-1/.metadata" in place.files.names()
    with pytest.raises(FileNotFoundError, match="being deleted"):
        place.resume(1)
    place.save(3)
    assert place.entries() == named(2, 3)


def roll_back(place, to, steps, **options):
    states = states_at(-1)
    with place.open(states, **options) as manager:
        manager.load(to)
        for step in steps:
            advance(states, step)
            manager.save(step)
            assert place.resume().step == step


@everywhere
def test_work_after_a_rollback_is_kept_and_resumed_from(place):
    place.save(10, 20, 30)
    roll_back(place, 10, [11, 12], keep_latest_k=2)
    assert place.entries() == named(11, 12)


def test_abandoned_steps_stay_until_they_are_saved_again(place):
    place.save(10, 20, 30)
    roll_back(place, 10, [15])
    assert place.resume(30).step == 30
    roll_back(place, None, [20, 30])
    assert place.entries() == named(10, 15, 20, 30)


def test_a_fallback_never_lands_on_an_abandoned_step(disk):
    disk.save(10, 20)
    roll_back(disk, 10, [30])
    disk.flip(disk.data_file(30))
    assert disk.resume().step == 10
    for step in 10, 30:
        disk.files.delete(f"step-{step}/{disk.marker}")
    with pytest.raises(ResumeError, match=r"abandoned: \[20\]"):
        disk.resume()


@everywhere
def test_a_step_that_was_skipped_is_kept_and_takes_no_slot(place):
    place.save(1, 2)
    place.flip(place.data_file(2))
    roll_back(place, None, [3], keep_latest_k=2)
    assert place.entries() == named(1, 2, 3) | {".step-2.skipped"}
    roll_back(place, None, [4, 5], keep_latest_k=2)
    assert place.entries() == named(2, 4, 5) | {".step-2.skipped"}


def test_a_job_that_never_loaded_spares_later_steps(place, caplog):
    place.save(100)
    place.save(1, 2, keep_latest_k=1)
    assert place.entries() == named(2, 100)
    assert "A resume will choose" in caplog.text


def test_linked_steps_are_kept_and_never_written_through(disk, tmp_path):
    elsewhere, run = local_place(disk.engine, tmp_path / "elsewhere"), tmp_path / "run"
    elsewhere.save(1)
    disk.save(2, 3)
    if disk.engine == "dcp":
        disk.folder = f"file://{disk.folder}"  # by way of fsspec, which follows links
    (run / "step-1").symlink_to(tmp_path / "elsewhere/step-1")
    (run / "best").symlink_to("step-2")
    roll_back(disk, None, [4], keep_latest_k=1)
    assert {path.name for path in run.iterdir()} == {"best", *named(1, 2, 4)}
    with disk.open(states := states_at(-1)) as manager:
        manager.load(1)
        advance(states, 7)
        manager.save(1)
    assert elsewhere.resume().step == 1


def test_a_link_to_a_missing_disk_is_no_fresh_start(disk, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/step-1").symlink_to(tmp_path / "unmounted/step-1")
    with pytest.raises(OSError, match="not there"):
        disk.resume()


@pytest.mark.parametrize("start", ["load()", "load(30)", "no load"])
def test_a_restarted_counter_neither_deletes_nor_replaces_the_run(stored, start):
    stored.save(20, 30)
    states = states_at(-1)
    with stored.open(states, keep_latest_k=1, interval=10) as manager:
        if start != "no load":
            manager.load(30 if start == "load(30)" else None)
        advance(states, 10)
        manager.save(10)
        for step in 20, 30:
            with pytest.raises(FileExistsError, match="did not continue"):
                manager.save(step)
        advance(states, 40)
        manager.save(40)
    assert stored.entries() == named(20, 30, 40)
    assert stored.resume(30).step == 30


def test_a_restart_is_noticed_before_its_first_due_step(disk):
    disk.save(10)
    with disk.open(states_at(0), interval=10) as manager:
        assert not manager.save(1)
        with pytest.raises(FileExistsError):
            manager.save(10)
    assert disk.resume().step == 10


def test_a_step_of_another_format_is_neither_deleted_nor_replaced(stored, caplog):
    stored.files.write("step-2/model.pt", b"from the script before")
    assert stored.resume() is None
    assert "Starting afresh" in caplog.text
    stored.save(1, keep_latest_k=1)
    with pytest.raises(FileExistsError, match="another format"):
        stored.save(2)
    stored.save(3, keep_latest_k=1)
    assert stored.entries() == named(2, 3)


def test_every_nth_and_pinned_steps_are_kept_by_later_jobs_too(stored):
    options = {"keep_latest_k": 2, "keep_every": 3}
    with stored.open(states_at(1), async_mode="thread", **options) as manager:
        manager.save(1)
        manager.pin(1)
        with pytest.raises(FileNotFoundError, match="step-2"):
            manager.pin(2)
    stored.save(2, 3, 4, 5, 6, **options)
    with stored.open(states_at(7), **options) as manager:
        assert manager.list_steps() == [1, 3, 5, 6]
        manager.unpin(1)
        manager.save(7)
    assert stored.entries() == named(3, 6, 7)


def test_a_pinned_step_outlives_a_rollback(disk):
    disk.save(1, 2)
    with disk.open(states_at(0), keep_latest_k=1) as manager:
        manager.pin(2)
        manager.load(1)
        with pytest.raises(FileExistsError, match="pinned"):
            manager.save(2)
        manager.save(3)
        assert manager.list_steps() == [3]
    assert disk.resume(2).step == 2


def test_each_save_and_deletion_is_logged(disk, caplog):
    caplog.set_level("INFO", "reference_impl")
    disk.save(1, 2, keep_latest_k=1)
    lines = [r.getMessage().split()[:2] for r in caplog.records if "reference_impl" in r.name]
    at = f"{disk.folder}/step-"
    assert lines == [["Saved", f"{at}1"], ["Saved", f"{at}2"], ["Deleted", f"{at}1:"]]


def test_a_copied_folder_with_other_times_is_the_same_folder(disk, tmp_path):
    disk.save(9, 10)
    copy = local_place(disk.engine, shutil.copytree(disk.folder, tmp_path / "copy"))
    for path in (tmp_path / "copy/step-10").iterdir():
        os.utime(path, (0, 0))
    roll_back(copy, None, [11], keep_latest_k=2)
    assert (copy.entries(), disk.entries()) == (named(10, 11), named(9, 10))
