"""Finds the modules and optimizers among the states, also inside a user's wrappers."""

import functools
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from reference_impl import compat
from reference_impl.manager.config import MODEL

# What DDP, torch.compile and activation checkpointing put into the names of parameters.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")
# A wrapper may also hold a whole data set, so the search is bounded.
_DEPTH, _WIDTH, _OBJECTS = 5, 256, 20_000
_DEAD_ENDS = (str, bytes, int, float, type, types.ModuleType, torch.Tensor)


@dataclass
class Parts:
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    # By id(parameter): where its module was found, and its name in that module.
    names: dict[int, tuple[str, str]] = field(default_factory=dict)
    # By memory address, since state_dict() gives other tensor objects.
    weights: set[int] = field(default_factory=set)
    broadcast: set[int] = field(default_factory=set)  # buffers that DDP takes from rank 0
    statistics: set[int] = field(default_factory=set)  # buffers for which any rank's will do


def find(states: Mapping[str, Any]) -> Parts:
    parts, seen = Parts(), set[int]()
    keys = sorted(states, key=lambda key: (key != MODEL, key))
    queue = deque((key, states[key], 0) for key in keys)
    while queue and len(seen) < _OBJECTS:
        label, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Parameter):
            _add_parameter(parts, value, "", label)
        elif isinstance(value, nn.Module):
            _add_module(parts, value, label, "")
        elif isinstance(value, torch.optim.Optimizer):
            parts.optimizers.append(value)
        if depth < _DEPTH and not isinstance(value, _DEAD_ENDS):
            inner = itertools.islice(_contents(value), _WIDTH)
            queue.extend((f"{label}.{key}", item, depth + 1) for key, item in inner)
    return parts


def unwrapped(name: str) -> str:
    """A stored name and a live one that agree in this mean the same tensor."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def plain_name(model: Any, name: str) -> str:
    """`name` without the parts that wrappers have added. A layer's own name may be "module"."""
    kept = []
    for part in name.split("."):
        if part not in _WRAPPERS[1:] and not isinstance(model, DistributedDataParallel):
            kept.append(part)
        model = getattr(model, part, None)
    return ".".join(kept)


def address(tensor: Any) -> int:
    """0 for anything but a tensor with memory of its own."""
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return 0
    local = compat.local_part(tensor)
    return local.data_ptr() if type(local) is torch.Tensor and local.layout is torch.strided else 0


def _add_parameter(parts: Parts, parameter: nn.Parameter, label: str, name: str) -> None:
    parts.names.setdefault(id(parameter), (label, name))
    if at := address(parameter):
        parts.weights.add(at)


def _add_module(parts: Parts, module: nn.Module, label: str, prefix: str) -> None:
    """The names are those of torch's get_state_dict."""
    for name, parameter in module.named_parameters(recurse=False):
        _add_parameter(parts, parameter, label, prefix + name)
    is_ddp = isinstance(module, DistributedDataParallel)
    if getattr(module, "track_running_stats", False):
        parts.statistics.update(map(address, module.buffers()))
    if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
        ignored = module.parameters_to_ignore
        buffers = {address(b) for name, b in module.module.named_buffers() if name not in ignored}
        parts.statistics |= buffers
        if module.process_group.size() == torch.distributed.get_world_size():
            parts.broadcast |= buffers
    for name, child in module.named_children():
        is_wrapped = is_ddp or name in _WRAPPERS[1:]
        _add_module(parts, child, label, prefix if is_wrapped else f"{prefix}{name}.")


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return enumerate([value.func, *value.args, *value.keywords.values()])
    if isinstance(value, types.FunctionType):
        return _closure(value)
    attributes = dict(getattr(value, "__dict__", {}))
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        own = (nn.Module, torch.optim.Optimizer)
        return [(name, item) for name, item in attributes.items() if isinstance(item, own)]
    return attributes.items()


def _closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not set yet
            yield name, cell.cell_contents


def identity(value: Any) -> tuple[Any, ...] | None:
    """The same for tensors that are tied to each other."""
    if not (at := address(value)):
        return None
    local = compat.local_part(value)
    return at, local.device, local.dtype, local.shape, local.stride()
