"""Watch the steps of a save or a load from outside the backend."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp

from conformance.media.operations import INJECTED

T = TypeVar("T")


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


def before(planner: T, method: str, hook: Callable[[Any], object]) -> T:
    """Have a planner of any class first pass that method's first argument to `hook`.

    It can still be pickled if the hook can.
    """
    setattr(planner, method, functools.partial(_after_hook, hook, planner, method))
    return planner


def _after_hook(hook: Callable[[Any], object], planner: Any, method: str, *a: Any, **k: Any) -> Any:
    hook(next(iter([*a, *k.values()])))
    return getattr(type(planner), method)(planner, *a, **k)


class Hooked:
    """Stands in for a writer or reader, and runs `around[name](method, ...)` for each call.

    Signatures are mirrored, since torch passes more arguments to methods that take `kwargs`.
    """

    def __init__(self, inner: Any, **around: Callable[..., Any]) -> None:
        vars(self).update(_inner=inner, _around=around)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        if name not in self._around:
            return found
        return functools.wraps(found)(lambda *a, **k: self._around[name](found, *a, **k))


def stepped(writer: Any, step: Callable[[str], object], items: bool = True) -> Any:
    """A writer that calls `step` with the name of each step of the protocol, and of each item."""

    def at_item(resolve_data: Callable[..., Any], write_item: dcp.WriteItem) -> Any:
        step(f"at item {write_item.index.fqn}")
        return resolve_data(write_item)

    def around(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step(f"before {name}")
        if name == "write_data" and items:
            args[1].resolve_data = functools.partial(at_item, args[1].resolve_data)
        result = method(*args, **kwargs)
        if name == "write_data":
            result.wait()
        if name in ("write_data", "finish"):
            step(f"after {name}")
        return result

    names = "set_up_storage_writer prepare_local_plan prepare_global_plan write_data finish"
    return Hooked(writer, **{name: functools.partial(around, name) for name in names.split()})
