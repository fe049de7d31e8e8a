"""Puts stored entries under the names that the live states have for them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reference_impl.manager import optimizers, trees
from reference_impl.manager.config import MODEL
from reference_impl.manager.engine import Entry
from reference_impl.manager.manifest import Contents
from reference_impl.manager.parts import unwrapped
from reference_impl.manager.trees import KeyPath, Node, dotted


@dataclass
class Matched:
    """What the optimizers of one rank found."""

    moments: dict[str, Any] = field(default_factory=dict)  # each entry's parameter, if it is known
    lists: set[str] = field(default_factory=set)  # the names of the lists of parameters
    used: set[str] = field(default_factory=set)  # and the sources of the stored ones
    new: list[str] = field(default_factory=list)  # parameters that the checkpoint does not know


def match_modules(tree: Node, stored: Contents, held: Collection[str]) -> bool:
    """Look under other wrappers' prefixes. True if the model is stored with no "model." at all."""
    for path, node in trees.nodes(tree):
        if node.is_module:  # another pipeline stage may have had the layer
            names = [dotted(at) for at, _ in trees.leaves(node, path)]
            stored.entries |= {name: stored.others[name] for name in names if name in stored.others}
    paths = {dotted(path): path for path, _ in trees.leaves(tree)}
    spare = {unwrapped(name): name for name in stored.entries if name not in held}
    found = {name: spare.get(unwrapped(name)) for name in paths if name not in stored.entries}
    # Hugging Face's own names may begin with "model.", so the layout that fits best wins.
    anywhere = {unwrapped(name): name for name in stored.entries}
    model = [name for name, path in paths.items() if path[0] == MODEL and path[1:]]
    bare = {name: anywhere.get(unwrapped(dotted(paths[name][1:]))) for name in model}
    nested = sum(name in stored.entries or bool(found[name]) for name in model)
    if is_bare := sum(map(bool, bare.values())) > nested:
        found |= bare
    _move(stored, [(old, paths[name]) for name, old in found.items() if old])
    return is_bare


def match_optimizers(
    tree: Node, stored: Contents, members: Mapping[str, Any], where: str
) -> Matched:
    """`members` has the stored lists of parameters, by source."""
    matched = Matched()

    def take_lists(optimizer: str, kind: str) -> list[list[Any]]:
        """One for each group. Those of ranks that had different ones are joined."""
        lists: list[list[Any]] = []
        while (name := f"{optimizer}.param_groups.{len(lists)}.{kind}") in stored.entries:
            sources = stored.differing.pop(name, [stored.entries[name].source or name])
            del stored.entries[name]
            matched.used.update(sources)
            keys = [key for source in sources for key in members[source]]
            lists.append(keys if len(sources) == 1 else list(dict.fromkeys(keys)))
        return lists

    for path, node in list(trees.nodes(tree)):
        name = dotted(path)
        if node.naming is None or not (groups := take_lists(name, "params")):
            continue
        given = take_lists(name, "param_names")
        found = optimizers.match(node.naming, groups, given, f"{name!r} in {where}")
        known = set(found.values())
        for group, names in enumerate(node.naming.names):
            matched.lists |= {f"{name}.param_groups.{group}.{k}" for k in ("params", "param_names")}
            matched.new += [f"{name}.state.{new}" for new in names if new not in known]
        keys = {str(key) for group in groups for key in group}
        moves = _moments(stored, path, keys, found)
        parameters, depth = node.naming.parameters(), len(path) + 1
        for entry in _move(stored, moves):
            matched.moments[entry.name] = parameters.get(entry.path[depth])
        # An optimizer makes its moments at first use, so these are newer than the checkpoint.
        newer = known - {new[depth] for _, new in moves}
        state = (node.children or {})["state"]
        state.children = {k: n for k, n in (state.children or {}).items() if k not in newer}
    return matched


def _moments(
    stored: Contents, path: KeyPath, keys: Collection[str], found: Mapping[str, str]
) -> list[tuple[str, KeyPath]]:
    """The new path of each moment. Those of parameters that are not here are dropped."""
    moves, prefix, depth = [], f"{dotted(path)}.state.", len(path) + 1
    for name in [name for name in stored.entries if name.startswith(prefix)]:
        inner = stored.entries[name].path[depth:]
        # Without DCP's record of the paths, a parameter's name is split at each of its dots.
        size = next((n for n in range(len(inner), 0, -1) if dotted(inner[:n]) in keys), 0)
        if inner and str(inner[0]) in keys:
            size = 1
        if size and dotted(inner[:size]) in found:
            moves.append((name, (*path, "state", found[dotted(inner[:size])], *inner[size:])))
        elif size:
            del stored.entries[name]
    return moves


def _move(stored: Contents, moves: list[tuple[str, KeyPath]]) -> list[Entry]:
    moved = [(old, replace(stored.entries[old], path=path)) for old, path in moves]
    differing = {new.name: stored.differing[old] for old, new in moved if old in stored.differing}
    for old, new in moved:
        if old != new.name:
            stored.entries.pop(old, None)
            stored.differing.pop(old, None)
    stored.entries |= {new.name: new for _, new in moved}
    stored.differing |= differing
    return [new for _, new in moved]
