"""Where in the target a failure arose, and which failures have one cause."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from conformance import frames
from conformance.checks.order import explains
from conformance.frames import Frame
from conformance.results import CheckResult, Outcome


def traceback_for(
    story: str, details: Sequence[str], raised: Mapping[str, list[Frame]], facts: Mapping[str, str]
) -> str:
    """`raised` has the frames of each exception, by the words in which a story would quote it."""
    packages = [frames.package_of(file) for name, file in facts.items() if name.endswith("_file")]
    if quoted := [text for text in raised if text in story]:
        return frames.formatted(raised[max(quoted, key=len)], packages)
    stack: list[Frame] = []  # of the first thread that hung or died in the target
    for line in details:
        if frame := frames.parsed(line):
            stack.insert(0, frame)
        elif stack:
            break
    has_stacks = any(line.endswith("(most recent call first):") for line in details)
    return frames.formatted(stack if has_stacks else [], packages)


def grouped(results: Sequence[CheckResult]) -> list[CheckResult]:
    """`results` are in order, the simplest first."""
    done: list[CheckResult] = []
    for result in results:
        like = next((each for each in done if _have_one_cause(each, result)), None)
        done.append(
            replace(result, same_cause_as=like.same_cause_as or like.id) if like else result
        )
    return done


def _have_one_cause(simpler: CheckResult, other: CheckResult) -> bool:
    if simpler.status is not other.status or not (simpler.outcome and other.outcome):
        return False
    # A reader that rightly refuses what a save has spoilt raises alike for many causes.
    spoilt = simpler.outcome is Outcome.UNLOADABLE and not simpler.id.startswith("roundtrip.")
    if (raised := _exception(simpler)) and raised == _exception(other) and not spoilt:
        return True
    if simpler.outcome is not other.outcome:
        return False
    same_advice = simpler.likely == other.likely and other.outcome is not Outcome.HANG
    return same_advice or explains(simpler.id, other.id)


def _exception(result: CheckResult) -> str:
    """Its class and the line that raised it, or else its words without names and numbers."""
    found = re.search(r" raised ((\w+(?:\.\w+)*(?:Error|Exception))\b.*)", result.message)
    place = re.findall(r'File ".*", line \d+', result.traceback)[-1:]
    if place:
        return f"{found and found[2]} {place}"
    return re.sub(r"'[^']*'|\S*[/\d]\S*", "", found[1]) if found else ""
