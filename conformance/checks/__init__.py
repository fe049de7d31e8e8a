"""The checks, with one module or package for each group."""

import functools
import importlib
import pkgutil
from dataclasses import replace

from conformance.checks.registry import REGISTERED, Check

# Among checks of one cost, those of earlier modules run first. A module that is not listed is last.
_MODULE_ORDER = """
smoke
roundtrip.contents roundtrip.uses
protocol.futures protocol.planners protocol.locations protocol.plans
asynchronous.snapshots asynchronous.futures asynchronous.sequences
distributed.round_trips distributed.errors distributed.uncoordinated s3.objects
crash.interrupted crash.debris crash.damage crash.guarantees crash.large s3.wire
protocol.history roundtrip.amounts protocol.timing
manager.resume manager.background manager.crashes manager.retention manager.recovery
manager.training manager.ranks manager.guarantees manager.any_state manager.long_runs
manager.end_to_end manager.history
permissions device.backends device.managers
storage.files storage.folders storage.renames storage.checkpoints storage.history storage.pressure
job.kills job.other_faults
"""


@functools.cache
def catalogue() -> dict[str, Check]:
    """Every check by id, in the order of a run: the cheapest first, after its prerequisites."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    waiting, ordered = sorted(REGISTERED.values(), key=_position), dict[str, Check]()
    while waiting:
        ready = (each for each in waiting if ordered.keys() >= {*each.info.prerequisites})
        if (check := next(ready, None)) is None:
            stuck = waiting[0].info
            missing = sorted({*stuck.prerequisites} - ordered.keys())
            raise ValueError(f"{stuck.id} names {missing}, which do not exist or form a circle")
        waiting.remove(check)
        ordered[check.info.id] = _with_inherited_requirements(check, ordered)
    return ordered


def _position(check: Check) -> tuple[bool, int, int]:
    modules = [f"{__name__}.{name}" for name in _MODULE_ORDER.split()]
    module = check.function.__module__
    place = modules.index(module) if module in modules else len(modules)
    return not check.basic, check.info.cost, place


def _with_inherited_requirements(check: Check, earlier: dict[str, Check]) -> Check:
    """A check also requires the basic checks of its kind, and what its prerequisites require."""
    basic = [name for name, each in earlier.items() if each.basic and each.kind == check.kind]
    inherited = [r for name in check.info.prerequisites for r in earlier[name].info.requires]
    required = {*basic, *inherited, *check.info.requires}
    in_order = tuple(name for name in earlier if name in required)
    return replace(check, info=replace(check.info, requires=in_order))
