"""Watch the steps of a save or a load from outside the backend."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed.checkpoint as dcp

from conformance.media.operations import INJECTED
from conformance.process.interleaving import let_others_run

T = TypeVar("T")

_IDLE_POLLS = 30  # a thread may open a connection on its way to an item


@dataclass
class PlannerError:
    """Has a planner raise at `key`, or by default at the last item of its plan.

    Where the calling thread shares the items with worker threads, it is chance which of them gets
    that key. The error then goes to a worker's first item, since only there can it be lost.
    """

    key: str | None = None
    fired: bool = False
    _caller: int = 0
    _arrived: dict[int, str] = field(default_factory=dict)  # each thread's first key
    _choices: list[str] = field(default_factory=list)  # the first one counts

    def attach(self, planner: T) -> T:
        before(planner, "finish_plan", self.at_plan)
        method = "commit_tensor" if isinstance(planner, dcp.LoadPlanner) else "resolve_data"
        return before(planner, method, self.at_item)

    def at_plan(self, plan: dcp.SavePlan | dcp.LoadPlan) -> None:
        self._caller = threading.get_ident()
        if self.key is None and plan.items:
            self.key = _key_of(plan.items[-1])

    def at_item(self, item: dcp.WriteItem | dcp.ReadItem) -> None:
        if not self._choices:
            self._choices.append(self._choose(_key_of(item)))
        if _key_of(item) == self._choices[0]:
            self.key, self.fired = self._choices[0], True
            raise RuntimeError(INJECTED)

    def _choose(self, first_key: str) -> str:
        self._arrived[threading.get_ident()] = first_key
        if threading.active_count() > 1:
            let_others_run(_IDLE_POLLS)
        workers = dict(self._arrived)
        if workers.pop(self._caller, None) and workers:
            return min(workers.values())
        return self.key or first_key


def _key_of(item: dcp.WriteItem | dcp.ReadItem) -> str:
    return (item.index if isinstance(item, dcp.WriteItem) else item.dest_index).fqn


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
