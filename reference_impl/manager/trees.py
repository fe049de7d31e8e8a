"""The live states as a tree, split into leaves in the way that DCP splits them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.checkpoint.stateful import Stateful

if TYPE_CHECKING:
    from reference_impl.manager.optimizers import Naming

KeyPath = tuple[Any, ...]


class Index(int):
    """A position in a list, as opposed to an integer key of a dict."""


@dataclass(eq=False)
class Node:
    value: Any
    children: dict[Any, "Node"] | None = None  # None for a leaf
    owner: Stateful | None = None  # set if `value` came from its state_dict()
    naming: "Naming | None" = None  # set if `value` is an optimizer's state dict

    @property
    def is_module(self) -> bool:
        """Whether it is a module's state dict, which a wrapper may have passed on."""
        is_passed_on = self.children is not None and hasattr(self.value, "_metadata")
        return is_passed_on or isinstance(self.owner, torch.nn.Module)


def expand(value: Any) -> Node:
    if is_stateful(value):
        node = expand(value.state_dict())
        node.owner = value
        return node
    if isinstance(value, Mapping):
        return Node(value, {key: expand(child) for key, child in value.items()})
    if is_branching(value):
        return Node(value, {Index(at): expand(child) for at, child in enumerate(value)})
    return Node(value)


def nodes(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    """Each node, before its children."""
    yield path, node
    for key, child in (node.children or {}).items():
        yield from nodes(child, (*path, key))


def leaves(node: Node, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Node]]:
    return ((at, found) for at, found in nodes(node, path) if found.children is None)


def rebuilt(plain: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """A copy of plain dicts and lists, with `change(path, leaf)` in the place of each leaf."""
    if isinstance(plain, Mapping):
        return {key: rebuilt(item, change, (*path, key)) for key, item in plain.items()}
    if is_branching(plain):
        return [rebuilt(item, change, (*path, at)) for at, item in enumerate(plain)]
    return change(path, plain)


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def is_stateful(value: Any) -> bool:
    # Much faster than isinstance() with a protocol, which matters for long lists.
    methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return methods and not isinstance(value, type)


def is_branching(value: Any) -> bool:
    """DCP stores a tuple whole. One that holds a stateful object must be opened all the same."""
    if isinstance(value, tuple):
        return _holds_stateful(value)
    return isinstance(value, list) and any(
        isinstance(item, Mapping | torch.Tensor) or is_stateful(item) or is_branching(item)
        for item in value
        if type(item) not in (int, float, str)
    )


def _holds_stateful(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_stateful, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_stateful, value))
    return is_stateful(value)
