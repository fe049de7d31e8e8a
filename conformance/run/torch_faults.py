"""The known faults of torch. Only these excuse a target, and only if the control shows them too."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from conformance.findings import Violation


@dataclass(frozen=True)
class TorchFault:
    checks: str
    releases: str
    signature: str  # a pattern for "outcome: what happened"
    report: str


KNOWN = (
    TorchFault(
        "async.*",
        "<2.7",
        r"wrong-data: .*holds a change that was made after async_save had returned",
        "torch 2.6 has this fault in its own staging of CPU tensors"
        " (https://github.com/pytorch/pytorch/issues/144657); 2.7.1 and later releases are right.",
    ),
    TorchFault(
        "async.conjugate-views",
        ">=2.9",
        r"wrong-data: 't0' differs first at \[0\]: it was \(1-2j\) \S+ and loaded as \(1\+2j\)",
        "torch's DefaultStager drops the conjugate bit, in 2.13.0 and 2.16.0 alike. No public"
        " report or fixed release is known.",
    ),
    TorchFault(
        "async.process-failure-reaches-future",
        ">=2.7,<2.9.1",
        r"(hang|refused): In the save after the one that failed:",
        "In torch 2.7 and 2.8 a failed save ends the background process, so the next save hangs or"
        " raises. 2.9.1 and later releases are right.",
    ),
    TorchFault(
        "distributed.subgroup",
        "<2.8",
        r"refused: On \d+ ranks: The save raised ValueError: Global rank 0 is not part of group",
        "Before 2.8, torch refuses a process group that leaves out rank 0.",
    ),
)


def known_fault(check_id: str, violation: Violation, torch: str) -> TorchFault | None:
    release = Version(torch).base_version
    for fault in KNOWN:
        applies = fnmatchcase(check_id, fault.checks) and release in SpecifierSet(fault.releases)
        if applies and re.match(fault.signature, f"{violation.outcome}: {violation}"):
            return fault
    return None
