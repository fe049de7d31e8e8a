"""Optimizer state by parameter name, in the layout of torch's get_state_dict.

An optimizer numbers its parameters. The numbers are replaced by names in the tree, and put back
just before `load_state_dict`, so that neither an optimizer nor its wrapper sees a difference.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from reference_impl.manager import trees
from reference_impl.manager.failures import ResumeError
from reference_impl.manager.parts import Parts, find, unwrapped
from reference_impl.manager.trees import Node

MEMBER_LIST = re.compile(r"\.param_groups\.[0-9]+\.(params|param_names)$")
_UNNAMED = "#"  # a bare number would come out of DCP as a string that no optimizer looks up
_Groups = list[list[Any]]


@dataclass(frozen=True)
class Naming:
    ids: _Groups  # as the optimizer has them
    names: _Groups
    given: _Groups  # its own `param_names`, if it has any
    optimizer: torch.optim.Optimizer | None

    def parameters(self) -> dict[str, torch.Tensor]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return dict(zip(_chain(self.names), _chain([g["params"] for g in groups]), strict=False))


def expand_named(states: Mapping[str, Any], keys: Collection[str]) -> tuple[Node, Parts]:
    """The tree of the states with these keys, each optimizer's under its parameters' names."""
    calls: list[tuple[torch.optim.Optimizer, Any]] = []
    with ExitStack() as hooks:
        for optimizer in find(states).optimizers:
            with suppress(AttributeError):  # a subclass that skips Optimizer.__init__
                hooks.enter_context(
                    optimizer.register_state_dict_post_hook(lambda *call: calls.append(call))
                )
        # Sorted, because state_dict() may run collectives, which ranks must enter in one order.
        tree = trees.expand({key: states[key] for key in sorted(keys) if key in states})
    parts = find(states)  # FSDP2 shows its sharded parameters for certain only after state_dict()
    for _, node in trees.nodes(tree):
        if _is_optimizer(node):
            node.naming = _naming(node, _optimizer_of(node, calls), parts)
            _rename(node, node.naming.ids, node.naming.names)
    return tree, parts


def put_numbers_back(node: Node) -> None:
    if node.naming is not None:
        _rename(node, node.naming.names, node.naming.ids)


def match(naming: Naming, stored: _Groups, stored_given: _Groups, what: str) -> dict[str, str]:
    """For each stored parameter that the optimizer has, its stored key and its live name."""
    if len(stored) != len(naming.names):
        raise ResumeError(f"{what} has {len(stored)} parameter groups, not {len(naming.names)}")
    if _has_names(stored) and _has_names(naming.names):
        theirs, ours = stored, naming.names
        if all(stored_given) and all(naming.given) and _sets(stored_given) == _sets(naming.given):
            theirs, ours = stored_given, naming.given
    elif _is_unique(stored_given, stored) and _is_unique(naming.given, naming.names):
        theirs, ours = stored_given, naming.given
    elif _sizes(stored) == _sizes(naming.names):
        return dict(zip(map(str, _chain(stored)), _chain(naming.names), strict=True))
    else:
        raise ResumeError(f"{what} has groups of {_sizes(stored)}, not {_sizes(naming.names)}")
    if not _is_unique(ours, naming.names):
        theirs, ours = stored, naming.names
    exact = set(_chain(ours)) <= set(_chain(theirs))
    spelled = str if exact else unwrapped
    live = {
        spelled(label): (group, name)
        for group, labels in enumerate(ours)
        for label, name in zip(labels, naming.names[group], strict=True)
    }
    found = {}
    for group, labels in enumerate(theirs):
        for label, key in zip(labels, stored[group], strict=True):
            if spelled(label) in live:
                live_group, found[str(key)] = live[spelled(label)]
                # A scheduler keeps its rates by the position of the group.
                if live_group != group:
                    raise ResumeError(f"{what} has {label!r} in group {group}, not {live_group}")
    return found


def keep_dtypes(naming: Naming, loaded: Mapping[Any, Any]) -> None:
    """Undo the cast to the parameter's dtype that `load_state_dict` gives to each moment."""
    if naming.optimizer is None:
        return
    for key, parameter in zip(_chain(naming.ids), naming.parameters().values(), strict=True):
        moments, stored = naming.optimizer.state.get(parameter, {}), loaded.get(key)
        for name, value in stored.items() if isinstance(stored, Mapping) else ():
            live = moments.get(name)
            tensors = isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor)
            if tensors and live.dtype != value.dtype:
                moments[name] = value.to(live.device)


def _is_optimizer(node: Node) -> bool:
    children = node.children or {}
    if not {"state", "param_groups"} <= children.keys():
        return False
    groups = children["param_groups"].value
    return (
        isinstance(children["state"].value, Mapping)
        and isinstance(groups, list)
        and all(isinstance(g, Mapping) and isinstance(g.get("params"), list) for g in groups)
        and all(isinstance(key, int | str) for g in groups for key in g["params"])
        and bool(groups)
    )


def _optimizer_of(node: Node, calls: list[tuple[torch.optim.Optimizer, Any]]) -> Any:
    """The optimizer whose state_dict() gave this node, perhaps by way of a copy."""
    groups = node.value["param_groups"]
    sizes = _sizes([group["params"] for group in groups])

    def fits(optimizer: torch.optim.Optimizer) -> bool:
        return _sizes([group["params"] for group in optimizer.param_groups]) == sizes

    fitting = [at for at, (optimizer, _) in enumerate(calls) if fits(optimizer)]
    same = [at for at in fitting if calls[at][1].get("param_groups") is groups]
    if isinstance(node.owner, torch.optim.Optimizer) and not same and fits(node.owner):
        return node.owner
    return calls.pop((same or fitting)[0])[0] if fitting else None


def _naming(node: Node, optimizer: torch.optim.Optimizer | None, parts: Parts) -> Naming:
    groups = node.value["param_groups"]
    ids = [list(group["params"]) for group in groups]
    given = [list(group.get("param_names", ())) for group in groups]
    choices: list[_Groups] = []
    if all(isinstance(key, str) for key in _chain(ids)):
        choices.append(ids)
    if optimizer is not None:
        found = [
            [
                parts.names.get(id(parameter), ("", labels[at] if labels else f"{_UNNAMED}{key}"))
                for at, (parameter, key) in enumerate(zip(group["params"], keys, strict=True))
            ]
            for group, keys, labels in zip(optimizer.param_groups, ids, given, strict=True)
        ]
        choices.append([[name for _, name in group] for group in found])
        choices.append([[".".join(filter(None, both)) for both in group] for group in found])
    numbered = [[f"{_UNNAMED}{key}" for key in group] for group in ids]
    names = next((names for names in [*choices, given] if _is_unique(names, ids)), numbered)
    return Naming(ids, names, given, optimizer)


def _rename(node: Node, old: _Groups, new: _Groups) -> None:
    assert node.children is not None
    state, renamed = node.children["state"], dict(zip(_chain(old), _chain(new), strict=True))
    state.children = {renamed.get(key, key): n for key, n in (state.children or {}).items()}
    for group, keys in zip(
        (node.children["param_groups"].children or {}).values(), new, strict=True
    ):
        assert group.children is not None
        group.children["params"] = Node(list(keys))


def _has_names(groups: _Groups) -> bool:
    return any(isinstance(key, str) and not key.startswith(_UNNAMED) for key in _chain(groups))


def _is_unique(names: _Groups, members: _Groups) -> bool:
    return _sizes(names) == _sizes(members) and len(set(_chain(names))) == len(_chain(names))


def _sets(groups: _Groups) -> list[set[Any]]:
    return [set(group) for group in groups]


def _sizes(groups: Sequence[Sequence[Any]]) -> list[int]:
    return [len(group) for group in groups]


def _chain(groups: _Groups) -> list[Any]:
    return [key for group in groups for key in group]
