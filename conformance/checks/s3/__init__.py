"""Object-store semantics, and faults on the wire."""

import functools

from conformance.checks.registry import check
from conformance.media import Feature

s3_check = functools.partial(check, needs=Feature.BUCKETS)
