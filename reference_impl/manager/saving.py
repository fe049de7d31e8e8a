"""One save, from the claim on the folder to retention. A kill at any point loses no step."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from reference_impl.layout import CorruptCheckpointError
from reference_impl.manager.claims import Claim
from reference_impl.manager.config import Config
from reference_impl.manager.failures import OtherFormatError, describe
from reference_impl.manager.ranks import Ranks
from reference_impl.manager.retention import Retention
from reference_impl.manager.steps import Condition, Mark, StepFolder, View, parse_step, step_name

logger = logging.getLogger(__name__)


@dataclass
class Course:
    """What this job knows of the steps, since its last load."""

    resumed: int | None = None
    whole: int | None = None  # the last step that it has read or written in full
    skipped: Collection[int] = ()
    rolled_back: Collection[int] = ()  # to be abandoned, once new work is saved
    lowest: int | None = None  # of the steps that `save` was given, due or not
    begun: set[int] = field(default_factory=set)
    spared: set[int] = field(default_factory=set)  # another run's: never replaced or deleted


class Saver:
    """Every rank calls `commit`. All that changes the folder itself is done by rank 0."""

    def __init__(self, folder: StepFolder, config: Config) -> None:
        self._folder = folder
        self._claim = Claim(folder)
        self._retention = Retention(folder, config)
        self.course = Course()

    def commit(self, name: str, write: Callable[[str], str | None], ranks: Ranks) -> None:
        folder, started = self._folder, time.monotonic()
        try:
            if ranks.first(lambda: self._prepare(name)):
                self._write(folder.spare(name), write, ranks)
                ranks.first(lambda: self._move(name))
            try:
                self._write(folder.at(name), write, ranks)
            except CorruptCheckpointError:
                ranks.first(lambda: self._retract(name))
                raise
            ranks.first(lambda: self._finish(name, started))
        except BaseException:
            self._retention.is_behind = True
            raise
        finally:
            if ranks.rank == 0:
                self._claim.release()

    @property
    def _contested(self) -> bool:
        return self._claim.contested

    def _prepare(self, name: str) -> bool:
        """Make room. True if the save would destroy a checkpoint before it commits its own."""
        folder, view = self._folder, self._claim.take()
        if (step := parse_step(name)) is not None:
            self._spare_later_steps(view, step)
        if self._retention.is_behind or view.marked() or self.course.skipped:
            view = self._make_room(view)
        status = self._replaceable(view, name) if view.is_present(name) else Condition.ABSENT
        if step is not None:
            self.course.begun.add(step)
        is_atomic = folder.engine.overwrites_atomically and name not in view.listing.links
        if view.has(name, Mark.MOVED) and not view.has(name, Mark.DELETING):
            folder.empty(folder.at(name))
        elif status in (Condition.COMPLETE, Condition.DAMAGED):
            if is_atomic:  # what is there stays acknowledged until the commit replaces it
                folder.mark(name, Mark.REWRITING)
            else:
                folder.empty(folder.spare(name))
            return not is_atomic
        elif (
            is_atomic
            and self._contested
            and "://" in folder.root
            and not view.has(name, Mark.DELETING)
        ):
            logger.info("Keeping what is in %s, which another job may yet commit", folder.at(name))
        elif view.is_present(name) or view.has(name, Mark.DELETING):
            folder.delete(view, name, "it holds no checkpoint, and is saved again")
        folder.mark(name, Mark.UNFINISHED)
        return False

    def _make_room(self, view: View) -> View:
        """Before the write, because on a full disk there is no afterwards."""
        folder, course, retention = self._folder, self.course, self._retention
        for name in map(step_name, course.skipped):
            if view.is_present(name) and not view.has(name, Mark.SKIPPED):
                folder.mark(name, Mark.SKIPPED)
        if course.resumed is not None and course.resumed not in course.begun:
            for mark in Mark.UNFINISHED, Mark.SKIPPED:  # the load has shown that it is good
                if view.has(step_name(course.resumed), mark):
                    folder.unmark(step_name(course.resumed), mark)
        was_behind, retention.is_behind = retention.is_behind, False
        if view.marked() or course.skipped:
            retention.clear_debris(folder.view(), after_commit=False, contested=self._contested)
            view, course.skipped = folder.view(), ()
        if was_behind and course.whole is not None:
            retention.prune(view, course.whole, course.spared, contested=self._contested)
            view = folder.view()
        return view

    def _spare_later_steps(self, view: View, saving: int) -> None:
        """Those that this job's counter has not come by are another run's, or another job's."""
        course, counter = self.course, saving
        if not course.begun and course.lowest is not None:
            has_restarted = course.resumed is None or course.lowest < course.resumed
            counter = course.lowest if has_restarted else saving
        known = {*course.spared, *course.rolled_back, *course.skipped, *course.begun}
        for step in view.steps:
            name = step_name(step)
            is_set_aside = view.is_abandoned(step) or view.has(name, Mark.SKIPPED)
            if step <= counter or step in known or is_set_aside:
                continue
            try:
                is_complete = self._folder.status(view, name)[0] is Condition.COMPLETE
            except Exception:
                is_complete = True
            if is_complete:
                course.spared.add(step)
        if (ahead := max(course.spared.intersection(view.steps), default=-1)) > saving:
            logger.warning(
                "A resume will choose %s, not step %d. To roll back, load(step=N) first.",
                *(self._folder.at(step_name(ahead)), saving),
            )

    def _replaceable(self, view: View, name: str) -> Condition:
        """The status of what is there now. It raises if that is not this job's to replace."""
        course, step, location = self.course, parse_step(name), self._folder.at(name)
        is_given_up = step in course.rolled_back or view.has(name, Mark.ABANDONED)
        try:
            status, reason = self._folder.status(view, name)
        except OtherFormatError as error:
            status, reason = Condition.FOREIGN, str(error)
        except Exception:
            if not is_given_up:
                raise
            status, reason = Condition.DAMAGED, ""
        if status is Condition.FOREIGN:
            raise FileExistsError(f"{location} has another format: {reason}. Move it away.")
        if status is not Condition.COMPLETE or step is None:
            return status
        if view.has(name, Mark.PINNED) and step not in (course.resumed, course.whole):
            raise FileExistsError(f"{location} is pinned. To replace it, unpin({step}) first.")
        is_behind = any(later >= step for later in course.spared if later in view.steps)
        if is_behind and not is_given_up and step not in course.begun:
            raise FileExistsError(
                f"{location} belongs to a run that this job did not continue. Roll back with"
                " load(step=N), or use another folder."
            )
        return status

    def _move(self, name: str) -> None:
        self._claim.check()
        self._folder.mark(name, Mark.MOVED)
        self._folder.empty(self._folder.at(name))

    def _write(self, location: str, write: Callable[[str], str | None], ranks: Ranks) -> None:
        def require_commit() -> None:
            try:
                found = self._folder.is_committed(location)
            except Exception:
                found = self._folder.is_committed(location)
            if not found:
                raise RuntimeError(f"the writer returned, but the reader finds no {location}")

        doubt = write(location)
        ranks.first(require_commit)
        self._folder.engine.confirm(location, doubt, ranks)

    def _retract(self, name: str) -> None:
        view = self._claim.check()
        if view.has(name, Mark.UNFINISHED) and not view.has(name, Mark.MOVED):
            self._folder.delete(view, name, "it was committed, but is not whole")

    def _finish(self, name: str, started: float) -> None:
        folder, course, view = self._folder, self.course, self._claim.check()
        if not view.is_present(name):
            raise RuntimeError(
                f"{folder.at(name)} was saved, but {type(folder.storage).__name__}"
                " does not list it, so no resume would find it. Pass a `storage` that sees what"
                " the writer writes."
            )
        folder.forget(view, name)
        logger.info("Saved %s in %.2f s", folder.at(name), time.monotonic() - started)
        if (step := parse_step(name)) is None:
            return
        course.whole = step
        self._abandon(view, step)
        try:
            self._prune(step)
        except Exception as error:
            self._retention.is_behind = True
            logger.warning("Saved step %d, but older ones remain: %s", step, describe(error))

    def _abandon(self, view: View, saved: int) -> None:
        """Set aside the steps that lay beyond the one that `load(step=N)` went back to."""
        course = self.course
        if course.resumed is None or saved < course.resumed:
            course.rolled_back = ()  # the counter has restarted, which is no rollback
            return
        if view.is_abandoned(course.resumed) and saved != course.resumed:
            self._folder.unmark(step_name(course.resumed), Mark.ABANDONED)
        # Lowest first: until the last mark is made, a crash resumes from the old tip.
        for step in sorted(set(course.rolled_back) - {saved}):
            if step in view.steps and not view.is_abandoned(step):
                self._folder.mark(step_name(step), Mark.ABANDONED)
        course.rolled_back = ()

    def _prune(self, step: int) -> None:
        retention, view = self._retention, self._claim.check()
        contested = self._contested
        retention.is_behind = contested
        # A rival that came after this job's claim owns the debris now.
        if view.marked() and not contested:
            retention.clear_debris(view, after_commit=True, contested=False)
            view = self._folder.view()
        retention.prune(view, step, self.course.spared, contested=contested)
