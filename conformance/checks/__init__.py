"""The checks, one module or package a group."""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from conformance.checks.order import position

if TYPE_CHECKING:
    from conformance.checks.registry import Check


@functools.cache
def catalogue() -> dict[str, "Check"]:
    """Every check by id, with the simplest first. This imports torch."""
    from conformance.checks.registry import REGISTERED

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    ids = sorted(REGISTERED, key=lambda id: position(id, REGISTERED[id].function.__module__))
    return {id: REGISTERED[id] for id in ids}
