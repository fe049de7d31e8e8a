"""Chooses the checkpoint to resume from, and loads it on all ranks or on none."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from reference_impl.layout import CorruptCheckpointError
from reference_impl.manager import manifest, optimizers, parts, snapshot, trees
from reference_impl.manager.config import MODEL, Config, matches
from reference_impl.manager.engine import Engine, Opened
from reference_impl.manager.failures import ResumeError, describe
from reference_impl.manager.fitting import Fitting, Job, ModelOnlyError
from reference_impl.manager.ranks import Ranks
from reference_impl.manager.restore import Restore
from reference_impl.manager.steps import COMMIT_FILES, Condition, StepFolder, step_name

logger = logging.getLogger(__name__)
T = TypeVar("T")

_LOOK_ALIKE = re.compile(
    r"(step|checkpoint|ckpt|epoch|iter|export)[a-z]*[^a-z0-9]?[0-9]|^[0-9]+$"
    r"|\.(distcp|safetensors|pt|pth|ckpt)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Resumed:
    """What `load` loaded. `skipped` maps each later step that was unusable to the reason.

    `unused` names the stored entries that no rank took, and `missing` the live entries that the
    checkpoint had no value for.
    """

    step: int
    checkpoint_id: str
    skipped: Mapping[int, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


class _DamagedError(ResumeError):
    """This checkpoint's bytes are bad; another's may be good."""


@dataclass(frozen=True)
class _Candidate:
    step: int
    location: str
    status: Condition
    reason: str


@dataclass
class Loader:
    """For one call of `load`."""

    folder: StepFolder
    ranks: Ranks
    states: Mapping[str, Any]
    config: Config
    later: list[int] = field(default_factory=list)  # the steps above one that was asked for
    model_only: set[int] = field(default_factory=set)  # skipped, though nothing is wrong with them
    _look_alikes: list[str] = field(default_factory=list)

    def latest(self, engine: Engine) -> Resumed | None:
        skipped: dict[int, str] = {}
        is_fresh = True
        candidates = self._candidates()  # lazy, so only rank 0 ever touches the storage
        while candidate := self.ranks.first(lambda: next(candidates, None)):
            try:
                return replace(self._load_step(engine, candidate), skipped=skipped)
            except (_DamagedError, ModelOnlyError) as error:
                logger.warning("Skipping step %d: %s", candidate.step, error)
                skipped[candidate.step] = str(error)
                is_fresh &= candidate.status is Condition.FOREIGN
                if isinstance(error, ModelOnlyError):
                    self.model_only.add(candidate.step)
        reasons = "".join(f"\n  {reason}" for reason in list(skipped.values())[:10])
        if not is_fresh:
            raise ResumeError(f"no step in {self.folder.root} can be resumed from:{reasons}")
        alike = self.ranks.first(lambda: self._look_alikes)
        hint = f", though it holds {alike}. A step is a folder named step-N" if alike else ""
        if self.config.must_resume:
            raise ResumeError(f"must_resume is set, and {self.folder.root} has no step{hint}")
        if alike:
            logger.warning("Starting afresh: %s has no step to resume%s", self.folder.root, hint)
        return None

    def exactly(self, engine: Engine, step: int) -> Resumed:
        candidate, self.later = self.ranks.first(lambda: self._find(step))
        return self._load_step(engine, candidate)

    def load(self, engine: Engine, step: int, location: str, *, model_only: bool) -> Resumed:
        ranks, config, where = self.ranks, self.config, location
        keys = ({MODEL} if model_only else self.states.keys()) - set(config.exclude_from_loading)

        def expand() -> tuple[parts.Parts, trees.Node]:
            tree, found = optimizers.expand_named(self.states, keys)
            for key, node in (tree.children or {}).items():
                snapshot.require_restorable(key, node)
            return found, tree

        found, tree = ranks.each(expand)
        shares = ranks.gather(lambda: (keys, {trees.dotted(p) for p, _ in trees.nodes(tree)}))
        all_keys = set().union(*(keys for keys, _ in shares))
        names = [names for _, names in shares]
        job = Job(ranks.size, set.union(*names), set.intersection(*names))

        def reading(action: Callable[[], T]) -> T:
            return self._reading(engine, location, action)

        opened = reading(lambda: engine.open(location, {*all_keys, *manifest.RESERVED}, ranks))
        data, members = reading(lambda: _read_first(opened, all_keys))

        def fit() -> Fitting:
            stored = manifest.contents(opened.entries, data, all_keys, ranks)
            return Fitting(tree, found, stored, job, config, where).run(members)

        fitting = self._agreeing(fit)
        unused, missing = self._account(fitting, opened, all_keys)
        in_place = opened.is_on_disk if config.load_in_place is None else config.load_in_place
        restore = ranks.each(lambda: Restore(fitting, casts=model_only, in_place=in_place))
        loaded = reading(lambda: opened.read(restore.targets, restore.live))
        ranks.each(lambda: restore.check(loaded))
        if in_place:
            self._read_in_place(opened, restore)
        ranks.each(lambda: restore.apply(loaded))
        if any(ranks.gather(lambda: bool(restore.changed))):
            ranks.each(lambda: restore.confirm(expand()[1]))
        logger.info("Loaded %s", location)
        if unused:
            logger.warning("%d entries of %s went unused: %s", len(unused), where, unused[:10])
        if missing:
            logger.warning("%d entries did not come from %s: %s", len(missing), where, missing[:10])
        return Resumed(step, location, unused=unused, missing=missing)

    def _read_in_place(self, opened: Opened, restore: Restore) -> None:
        """These bytes were good a moment ago, and no other step can be tried from here on."""
        try:
            self.ranks.each(lambda: opened.read(restore.live))
        except Exception as error:
            logger.warning("The states are partly loaded; trying again after %s", describe(error))
            self.ranks.each(lambda: opened.read(restore.live))

    def _account(
        self, fitting: Fitting, opened: Opened, keys: Collection[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The entries that are unused and missing, over all ranks."""
        shares = self.ranks.gather(lambda: (fitting.used(), fitting.strays(), fitting.missing))
        used = set().union(*(used for used, _, _ in shares))
        if strays := set.intersection(*(strays for _, strays, _ in shares)) - used:
            raise fitting.per_rank_error(strays)
        missing = sorted({name for _, _, names in shares for name in names})
        unused, taken = set(), {opened.entries[name].path[0] for name in used}
        for name, entry in opened.entries.items():
            key = str(entry.path[0])
            if key == manifest.PER_RANK:
                key = manifest.base_name(name).partition(".")[0]
            if name not in used and key not in (
                manifest.MANIFEST,
                *self.config.exclude_from_loading,
            ):
                unused.add(name if key in keys or key in taken else key)
        # A state that starts empty lacks no entry, so only this shows that it was renamed.
        unfed = sorted(set().union(*self.ranks.gather(lambda: fitting.unfed)))
        unfed = [key for key in unfed if not any(matches(name, [key]) for name in missing)]
        if unfed and (left := sorted(name for name in unused if "." not in name)):
            raise ResumeError(
                f"{fitting.where} has no {unfed}, and {left[:5]} would go unused. If no state was"
                " renamed, use allow_missing."
            )
        return tuple(sorted(unused)), tuple(missing)

    def _load_step(self, engine: Engine, candidate: _Candidate) -> Resumed:
        if candidate.status is Condition.DAMAGED:
            raise _DamagedError(f"{candidate.location} is damaged ({candidate.reason})")
        if candidate.status is Condition.FOREIGN:
            raise _DamagedError(f"{candidate.location} has another format: {candidate.reason}")
        seed = candidate.step == 0 and any(self.ranks.gather(lambda: MODEL in self.states))
        return self.load(engine, candidate.step, candidate.location, model_only=seed)

    def _candidates(self) -> Iterator[_Candidate]:
        view = self.folder.view()
        found, crashed = False, set()
        for step in view.steps:
            if view.is_abandoned(step):
                continue
            location = self.folder.locate(view, step_name(step))
            status, reason = self.folder.status(view, step_name(step))
            if status in (Condition.ABSENT, Condition.UNFINISHED):
                logger.warning("Ignoring %s, an unfinished save: %s", location, reason)
                crashed.add(step_name(step))
                continue
            found |= status is not Condition.FOREIGN
            yield _Candidate(step, location, status, reason)
        if not found and (abandoned := list(filter(view.is_abandoned, view.steps))):
            raise ResumeError(
                f"{self.folder.root} holds only steps that a rollback abandoned: {abandoned}."
                " Choose one with load(step=N)."
            )
        self._look_alikes = [
            name
            for name in sorted({*view.listing.folders, *view.listing.files} - crashed)
            if name in COMMIT_FILES or (_LOOK_ALIKE.search(name) and not name.startswith("."))
        ][:10]

    def _find(self, step: int) -> tuple[_Candidate, list[int]]:
        view = self.folder.view()
        location = self.folder.locate(view, step_name(step))
        if step not in view.steps:
            raise FileNotFoundError(f"there is no step {step}: {location} does not exist")
        status, reason = self.folder.status(view, step_name(step))
        if status not in (Condition.COMPLETE, Condition.DAMAGED):
            raise FileNotFoundError(f"{location} is not a complete checkpoint: {reason}")
        return _Candidate(step, location, status, reason), [n for n in view.steps if n > step]

    def _reading(self, engine: Engine, location: str, action: Callable[[], T]) -> T:
        """An error means damage only if the stored bytes bear that out."""
        try:
            return self.ranks.each(action)
        except Exception as error:
            failure = error
        reason: str | None = describe(failure)
        if not all(self.ranks.gather(lambda: isinstance(failure, CorruptCheckpointError))):
            reason = None
            with suppress(Exception):
                reason = self.ranks.first(lambda: engine.damage(location, failure))
            if reason is None:
                raise failure
            with suppress(Exception):  # a backend may pack its files in a way of its own
                return self.ranks.each(action)
        raise _DamagedError(f"{location} cannot be loaded ({reason})") from failure

    def _agreeing(self, action: Callable[[], T]) -> T:
        """Like `Ranks.each`, but every rank skips a step that is model-only for any."""
        results: list[T] = []

        def attempt() -> ModelOnlyError | None:
            try:
                results.append(action())
            except ModelOnlyError as error:
                return error
            return None

        if error := next(filter(None, self.ranks.gather(attempt)), None):
            raise error
        return results[0]


def _read_first(opened: Opened, keys: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """The manifest, and the optimizers' lists of parameters, which the rest depends on."""
    targets: dict[str, torch.Tensor | None] = {
        name: None
        for name, entry in opened.entries.items()
        if optimizers.MEMBER_LIST.search(name) and entry.shape is None
        if entry.path[0] in (*keys, manifest.PER_RANK)
    }
    if entry := opened.entries.get(manifest.MANIFEST):
        targets[manifest.MANIFEST] = torch.empty(entry.shape or (), dtype=torch.uint8)
    return targets.get(manifest.MANIFEST), opened.read(targets) if targets else {}
