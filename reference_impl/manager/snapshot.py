"""What one rank has to save. A state that could not be restored is refused here."""

import copy
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reference_impl import compat
from reference_impl.manager import optimizers, parts, trees, values
from reference_impl.manager.engine import Entry
from reference_impl.manager.trees import KeyPath, Node, dotted

Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class Snapshot:
    state: dict[str, Any]  # plain dicts and lists
    outline: list[Entry]  # its leaves and shells, in order
    is_plain: bool  # whether DCP's own record of the paths says as much as the outline
    broadcast: set[str]  # these two are the names of the buffers that `Parts` describes
    statistics: set[str]


class Camera:
    """Takes snapshots of the states. It tries out each kind of value only once."""

    def __init__(self, never_loaded: Collection[str]) -> None:
        self._never_loaded = never_loaded
        self._tried: set[tuple[str, type]] = set()

    def take(self, states: Mapping[str, Any], convert: Convert) -> Snapshot:
        tree, found = optimizers.expand_named(states, states)
        self._check(tree)
        outline: list[Entry] = []
        state = {
            key: _plain(node, (key,), convert, outline, False)
            for key, node in (tree.children or {}).items()
        }
        addresses = {
            dotted(path): address
            for path, leaf in trees.leaves(tree)
            if (address := parts.address(leaf.value))
        }
        return Snapshot(
            state,
            outline,
            is_plain=not any(map(_needs_outline, outline)),
            broadcast={name for name, at in addresses.items() if at in found.broadcast},
            statistics={name for name, at in addresses.items() if at in found.statistics},
        )

    def _check(self, tree: Node) -> None:
        names = Counter(dotted(path) for path, _ in trees.leaves(tree))
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two entries of the states would both be stored as {twice[0]!r}")
        for key, state in (tree.children or {}).items():
            if key in self._never_loaded:
                continue
            require_restorable(key, state)
            for path, node in trees.nodes(state, (key,)):
                if not values.is_stable_key(path[-1]):
                    raise TypeError(
                        f"{dotted(path[:-1])!r} has a key that no load would find again"
                    )
                kind = dotted(path), type(node.value)
                if node.children is None and kind not in self._tried:
                    if obstacle := values.obstacle(node.value):
                        raise TypeError(f"{dotted(path)!r} {obstacle}")
                    self._tried.add(kind)


def require_restorable(key: str, node: Node) -> None:
    """The manager holds no variable of the caller's, so each state must change in place."""

    def is_mutable(node: Node) -> bool:
        if node.owner is not None or isinstance(node.value, MutableMapping):
            return True
        if node.children is not None and not isinstance(node.value, list):
            return all(map(is_mutable, node.children.values()))
        return values.goes_back_in_place(node.value)

    if not is_mutable(node):
        raise TypeError(
            f"states[{key!r}] is a {type(node.value).__name__}, which cannot be restored in"
            " place. Put it in a dict, or give it state_dict() and load_state_dict()."
        )


def converter(*, detach: bool, dtype: torch.dtype | None) -> Convert:
    """With `detach`, what it gives shares no memory with the states."""

    def change(part: torch.Tensor) -> torch.Tensor:
        cast = dtype if dtype and part.is_floating_point() else part.dtype
        if detach:
            part = part.to("cpu", cast, copy=True, memory_format=torch.contiguous_format)
        return part.resolve_conj().resolve_neg().to(cast)

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return compat.map_local(value, change)
        return copy.deepcopy(value) if detach else value

    return convert


def _plain(node: Node, path: KeyPath, convert: Convert, outline: list[Entry], fixed: bool) -> Any:
    """`fixed` says that the node is a module's, whose live value a load can always follow."""
    if node.children is None:
        outline.append(Entry(path, placements=None if fixed else _placements(node.value)))
        return convert(node.value)
    if (shell := _shell(node)) is not None:
        outline.append(Entry(path, shell=shell))
    items = {
        key: _plain(child, (*path, key), convert, outline, node.is_module)
        for key, child in node.children.items()
    }
    if isinstance(node.value, Mapping):
        return items
    if trees.is_branching(listed := list(items.values())):
        return listed
    outline.append(Entry(path, shell=[]))  # DCP would take this list for one value
    return {str(at): item for at, item in items.items()}


def _placements(value: Any) -> tuple[int | None, ...] | None:
    if not isinstance(value, DTensor):
        return None
    return tuple(getattr(placement, "dim", None) for placement in value.placements)


def _shell(node: Node) -> Any:
    """An empty container like the node's, if the paths of its leaves do not imply one."""
    if node.owner is None and not node.is_module:
        if type(node.value) in (OrderedDict, Counter):
            return type(node.value)()
        if type(node.value) is defaultdict and _pickles(node.value.default_factory):
            return defaultdict(node.value.default_factory)
    return None if node.children else {}


def _pickles(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _needs_outline(entry: Entry) -> bool:
    typed = any(type(key) not in (str, trees.Index) for key in entry.path)
    return typed or entry.shell is not None or entry.placements is not None
