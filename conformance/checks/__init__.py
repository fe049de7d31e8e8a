"""The checks, one module or package a group."""

import functools
import importlib
import pkgutil

from conformance.checks.registry import REGISTERED, Check

# Simple rules come first. A module that is not named here is found too, and ends its group.
_ORDER = """roundtrip protocol.futures protocol.planners protocol.locations protocol.plans
protocol distributed crash.interrupted
crash.debris crash asynchronous.snapshots asynchronous s3 manager.resume manager.background
manager.crashes manager.retention manager.bad_days manager.training manager
storage.files storage.folders storage.renames storage"""


@functools.cache
def catalogue() -> dict[str, Check]:
    """Every check by id, in the order of the manual. This imports torch."""
    order = [f"{__name__}.{name}." for name in _ORDER.split()]
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)

    def position(check: Check) -> tuple[int, str]:
        module = f"{check.function.__module__}."
        return next((n for n, each in enumerate(order) if module.startswith(each)), 99), module

    return {check.info.id: check for check in sorted(REGISTERED.values(), key=position)}
