"""Gives the live tree the shape that a checkpoint has for this rank, and each leaf its entry."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from reference_impl.manager import renaming, trees
from reference_impl.manager.config import MODEL, Config, matches
from reference_impl.manager.engine import Entry
from reference_impl.manager.failures import ResumeError
from reference_impl.manager.manifest import Contents, prefixes
from reference_impl.manager.parts import Parts, address, identity, unwrapped
from reference_impl.manager.trees import Index, KeyPath, Node, dotted


class ModelOnlyError(ResumeError):
    """The checkpoint holds the model and nothing else."""


@dataclass(frozen=True)
class Job:
    """The live states of all ranks, by the names of their nodes."""

    size: int
    anywhere: set[str]
    everywhere: set[str]


class Fitting:
    """One rank's side of it. It changes the tree, and none of the live objects."""

    def __init__(
        self, tree: Node, parts: Parts, stored: Contents, job: Job, config: Config, where: str
    ) -> None:
        self.tree, self.parts, self.config, self.where = tree, parts, config, where
        self._stored, self._job = stored, job
        self._resized = stored.saved_size not in (None, job.size)
        self.entries: dict[Node, Entry] = {}  # of each leaf that is loaded
        self.missing: list[str] = []  # live entries that keep their values
        self.unfed: list[str] = []  # states of which the checkpoint has nothing
        self.matched = renaming.Matched()

    def run(self, members: Mapping[str, Any]) -> "Fitting":
        is_bare = renaming.match_modules(self.tree, self._stored, self._job.anywhere)
        self._refuse_model_only(is_bare)
        self.matched = renaming.match_optimizers(self.tree, self._stored, members, self.where)
        kept = self._settle_differences()
        live = {dotted(path): node for path, node in trees.nodes(self.tree)}
        states = {key: (node, node.value) for key, node in (self.tree.children or {}).items()}
        for entry in self._stored.entries.values():
            is_placed = entry.name in live and live[entry.name].children is None
            if not is_placed and not (is_bare and entry.path[0] == MODEL):
                self._graft(entry, live)
        order: dict[str, tuple[int, Any]] = {}
        for at, entry in enumerate(self._stored.entries.values()):
            for prefix in prefixes(entry.path):
                order.setdefault(dotted(prefix), (at, prefix[-1]))
        for key, (node, value) in states.items():
            if node.owner is None and node.value is not value:
                raise ResumeError(f"{key!r} in {self.where} is not a {type(value).__name__}")
            may_be_empty = node.is_module or isinstance(node.owner, torch.amp.GradScaler)
            if key not in order and not (may_be_empty or matches(key, self.config.allow_missing)):
                self.unfed.append(key)
            self._follow(node, (key,), order)
        self._assign(kept)
        return self

    def used(self) -> set[str]:
        return self.matched.used | {entry.source or "" for entry in self.entries.values()}

    def strays(self) -> set[str]:
        """Sources that only some of the old ranks had. A load must not drop them unasked."""
        stored = self._stored
        if not self._resized or self.config.on_new_world_size != "error":
            return set()
        modules = {dotted(path) for path, node in trees.nodes(self.tree) if node.is_module}
        by_rank = any(key in self._job.anywhere for key in stored.partial if "." not in key)
        found = set()
        for name, entry in stored.entries.items():
            key = str(entry.path[0])
            if key in self._job.anywhere:
                is_stray = name in stored.partial
            else:
                is_stray = by_rank and key in stored.partial
            is_wanted = key not in self.config.exclude_from_loading and entry.source is not None
            if is_stray and is_wanted and modules.isdisjoint(map(dotted, prefixes(entry.path))):
                found.add(entry.source or name)
        return found

    def per_rank_error(self, names: Collection[str]) -> ResumeError:
        return ResumeError(
            f"{self.where} has values that differ between its {self._stored.saved_size} ranks,"
            f" and the world size is now {self._job.size}: {sorted(names)[:5]}. Resume on the same"
            " ranks, or use on_new_world_size or exclude_from_loading."
        )

    def _refuse_model_only(self, is_bare: bool) -> None:
        """A checkpoint with other states, under whatever names, is not model-only."""
        lacking = {
            path[0]
            for path, _ in trees.leaves(self.tree)
            if path[0] != MODEL and not matches(dotted(path), self.config.allow_missing)
        }
        model = {unwrapped(name) for name in self._job.anywhere}
        entries = self._stored.entries.values()
        is_all_model = all(
            entry.path[0] == MODEL or (is_bare and unwrapped(f"{MODEL}.{entry.name}") in model)
            for entry in entries
        )
        if lacking and entries and is_all_model and MODEL in self._job.anywhere:
            raise ModelOnlyError(
                f"{self.where} is model-only: it lacks {sorted(lacking)}. To start from it, use"
                " exclude_from_loading, or initial_load_path with a new folder."
            )

    def _settle_differences(self) -> set[str]:
        """Apply the policy to values that have no rank to go back to. Returns those it keeps."""
        policy, stored = self.config.on_new_world_size, self._stored
        states = self.tree.children or {}
        names = {
            n for n, e in stored.entries.items() if n in stored.differing and e.path[0] in states
        }
        live = {dotted(path): leaf.value for path, leaf in trees.leaves(self.tree)}
        # No policy may give one pipeline stage the weights or moments of another.
        weights = [
            name
            for name in names
            if name in self.matched.moments or address(live.get(name)) in self.parts.weights
        ]
        if weights or (names and policy == "error"):
            raise self.per_rank_error(weights or names)
        if policy != "keep":
            return set()
        for name in names:
            del stored.entries[name]
        return names

    def _graft(self, entry: Entry, live: Collection[str]) -> None:
        """Make room for a stored leaf that the live state lacks, such as a fresh optimizer's."""
        node = (self.tree.children or {}).get(entry.path[0])
        if node is None or not self._belongs_here(entry, live):
            return
        for key in entry.path[1:]:
            if isinstance(node.value, torch.Tensor):
                return
            if not node.children and not node.is_module:
                _open(node, [] if isinstance(key, Index) else {})
            assert node.children is not None
            key = self._live_key(node.children, key)
            if key not in node.children and node.is_module:
                return
            node = node.children.setdefault(key, Node(None))
        if isinstance(node.value, torch.Tensor) or node.is_module:
            return
        if entry.shell is not None:
            if not node.children:
                _open(node, copy.copy(entry.shell))
        elif all(found is node or found.owner is None for _, found in trees.nodes(node)):
            node.children = None

    def _belongs_here(self, entry: Entry, live: Collection[str]) -> bool:
        """False if another rank has a better claim to the entry."""
        if entry.path[0] in self._stored.own or entry.name in self.matched.moments:
            return True
        nearest = next(n for n in map(dotted, prefixes(entry.path)) if n in self._job.anywhere)
        holders = self._stored.partial.get(entry.name)
        if nearest not in live or holders is None:
            return nearest in live
        is_first = self.config.on_new_world_size == "first" and 0 in holders
        return is_first or nearest in self._stored.partial

    def _live_key(self, children: Mapping[Any, Node], key: Any) -> Any:
        """Without a manifest, DCP has each key of a dict as a string."""
        if key in children or self._stored.saved_size is not None or not isinstance(key, str):
            return key
        if key.isascii() and key.isdigit() and type(next(iter(children), "")) is int:
            return int(key)
        return next((k for k in children if not isinstance(k, str) and str(k) == key), key)

    def _follow(self, node: Node, path: KeyPath, order: Mapping[str, tuple[int, Any]]) -> None:
        """Take over the stored keys and their order, and drop a collection's newer items."""
        if not node.children or node.is_module:
            return
        items = []
        for key, child in node.children.items():
            self._follow(child, (*path, key), order)
            name = dotted((*path, key))
            at, stored_key = order.get(name, (len(self._stored.entries), key))
            is_newer = name not in order and dotted(path) in order and not isinstance(key, str)
            is_exact = self._stored.saved_size is not None and str(stored_key) == str(key)
            if not (is_newer and self._may_drop(child, name)):
                items.append((at, stored_key if is_exact else key, child))
        node.children = {key: child for _, key, child in sorted(items, key=lambda item: item[0])}

    def _may_drop(self, node: Node, name: str) -> bool:
        inside = [found for _, found in trees.nodes(node)]
        is_new_rank = self._stored.saved_size != self._job.size and name not in self._job.everywhere
        is_unrecorded = self._stored.saved_size is None and not any(trees.leaves(node))
        if is_new_rank or is_unrecorded or any(found.owner is not None for found in inside):
            return False
        has_tensors = any(isinstance(found.value, torch.Tensor) for found in inside)
        return not has_tensors or matches(name, self.config.allow_resize)

    def _assign(self, kept: Collection[str]) -> None:
        # Optimizers gain settings from release to release.
        settings = {name.rpartition(".")[0] for name in self.matched.lists}
        absent = []
        for path, leaf in trees.leaves(self.tree):
            name = dotted(path)
            if name in self._stored.entries:
                self.entries[leaf] = self._stored.entries[name]
            elif name not in self.matched.lists:
                absent.append((name, leaf, name in kept or dotted(path[:-1]) in settings))
        tied = {identity(leaf.value) for leaf in self.entries} - {None}  # Hugging Face stores one
        absent = [found for found in absent if identity(found[1].value) not in tied]
        self.missing = [*(name for name, _, _ in absent), *self.matched.new]
        is_lenient = self._resized and self.config.on_new_world_size != "error"

        def is_new_ranks(name: str, leaf: Node) -> bool:
            is_weight = address(leaf.value) in self.parts.weights
            return is_lenient and name not in self._job.everywhere and not is_weight

        needed = [n for n, leaf, optional in absent if not optional and not is_new_ranks(n, leaf)]
        allowed = self.config.allow_missing
        if refused := [name for name in needed + self.matched.new if not matches(name, allowed)]:
            advice = "on_new_world_size or allow_missing" if self._resized else "allow_missing"
            raise ResumeError(
                f"{self.where} lacks {len(refused)} entries of the states: {refused[:5]}. To keep"
                f" their live values, use {advice}."
            )


def _open(node: Node, empty: Any) -> None:
    """Make a container of the node. A live one of the right kind stays."""
    if not isinstance(node.value, list if isinstance(empty, list) else Mapping):
        node.value = empty
    node.children = {}
