"""Watch the steps of a save or a load from outside the backend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed.checkpoint as dcp

from conformance.media.operations import INJECTED


@dataclass
class FailAt:
    """A hook that raises at one key, or with None at every key."""

    key: str | None = None
    fired: bool = False

    def __call__(self, item: dcp.WriteItem | dcp.ReadItem) -> None:
        index = item.index if isinstance(item, dcp.WriteItem) else item.dest_index
        if self.key in (None, index.fqn):
            self.fired = True
            raise RuntimeError(INJECTED)


class HookedSavePlanner(dcp.DefaultSavePlanner):
    """Calls `hook(item)` on whichever thread the writer asks for an item's data."""

    def __init__(self, hook: Callable[[dcp.WriteItem], object]) -> None:
        super().__init__()
        self.hook = hook

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        self.hook(write_item)
        return super().resolve_data(write_item)


class HookedLoadPlanner(dcp.DefaultLoadPlanner):
    """Calls `hook(item)` on whichever thread the reader hands a tensor over."""

    def __init__(self, hook: Callable[[dcp.ReadItem], object]) -> None:
        super().__init__()
        self.hook = hook

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: Any) -> None:
        self.hook(read_item)
        super().commit_tensor(read_item, tensor)


class Hooked:
    """Stands in for a writer or reader, and runs `around[name](method, ...)` for each call.

    Signatures are mirrored, since torch passes more arguments to methods that take `kwargs`.
    """

    def __init__(self, inner: Any, **around: Callable[..., Any]) -> None:
        self._inner, self._around = inner, around

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        if name not in self._around:
            return found
        return functools.wraps(found)(lambda *a, **k: self._around[name](found, *a, **k))


def stepped(writer: Any, step: Callable[[str], object]) -> Any:
    """A writer that calls `step` with the name of each step of the protocol, and of each item."""

    def at_item(resolve_data: Callable[..., Any], write_item: dcp.WriteItem) -> Any:
        step(f"at item {write_item.index.fqn}")
        return resolve_data(write_item)

    def around(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step(f"before {name}")
        if name == "write_data":
            args[1].resolve_data = functools.partial(at_item, args[1].resolve_data)
        result = method(*args, **kwargs)
        if name == "write_data":
            result.wait()
        if name in ("write_data", "finish"):
            step(f"after {name}")
        return result

    names = "set_up_storage_writer prepare_local_plan prepare_global_plan write_data finish"
    return Hooked(writer, **{name: functools.partial(around, name) for name in names.split()})
