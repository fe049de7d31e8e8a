"""Checks of a torch_checkpointing Storage. They import that package only when they run."""

import functools
from importlib.util import find_spec

from conformance.checks.registry import check

storage_check = functools.partial(check, available=bool(find_spec("torch_checkpointing")))
