"""From what a check's worker reported to a status."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from conformance.findings import Broken, Finding, NotRun, Violation
from conformance.results import CheckInfo, CheckResult, Outcome, Status, is_required
from conformance.run.description import Description
from conformance.run.torch_faults import known_fault

# The groups in which torch's own planners, collectives and executors can be what fails.
_GROUPS_WITH_CONTROL = ("roundtrip.", "protocol.", "distributed.", "async.")
_UNEXPLAINED = (
    "A correct control backend fails in the same way, and this is no known fault of torch. Look at"
    " the machine and at the release of torch. The target has not been judged."
)


@dataclass
class Evidence:
    finding: Finding | None = None
    value: Any = None
    records: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    shortage: str = ""  # what the machine lacked, if the check did not pass
    unused: str = ""  # the remedy, if the check stored nothing on the medium

    def add(self, name: str, value: Any) -> None:
        self.records[name].append(value)

    def last(self, name: str) -> str:
        return str(self.records[name][-1]) if self.records[name] else ""


def may_be_upstream(check: CheckInfo, evidence: Evidence) -> bool:
    found = evidence.finding
    return (
        isinstance(found, Violation)
        and check.id.startswith(_GROUPS_WITH_CONTROL)
        and not (found.staging and any(evidence.records["stages"]))
        and not evidence.shortage
    )


def fail_alike(evidence: Evidence, control: Evidence) -> bool:
    ours, theirs = evidence.finding, control.finding
    if not (isinstance(ours, Violation) and isinstance(theirs, Violation)):
        return False
    # A hang and a refusal have the same signature only where a check knows them to be one fault.
    alike = {ours.outcome, theirs.outcome} == {Outcome.HANG, Outcome.REFUSED} and ours.signature
    return ours.signature == theirs.signature and bool(ours.outcome is theirs.outcome or alike)


def grade(check: CheckInfo, evidence: Evidence, target: Description, shared: bool) -> CheckResult:
    """`shared` says that the control has failed in the same way."""
    records, found = evidence.records, evidence.finding
    result = CheckResult(
        id=check.id,
        level=check.level,
        status=Status.PASS,
        rule=check.rule,
        guarantee=check.guarantee,
        trials=len(set(records["trial"])),
        tiers=tuple(dict.fromkeys(filter(None, records["tier"]))),
        timelines=tuple(records["timeline"]),
        note=evidence.last("note"),
    )
    if full := evidence.shortage:
        return replace(result, status=Status.ERROR, message=f"{full} The check ended so: {found}")
    if isinstance(found, Broken):
        return replace(result, status=Status.ERROR, message=str(found))
    if isinstance(found, NotRun):
        return replace(result, status=Status.NOT_RUN, message=str(found))
    if isinstance(found, Violation):
        result = replace(
            result,
            status=Status.FAIL,
            trials=max(result.trials, 1),
            outcome=found.outcome,
            message=f"{evidence.last('context')} {found.happened}".strip(),
            likely=found.likely or check.likely,
            example=found.example or evidence.last("example"),
            details=found.details,
        )
        known = known_fault(check.id, found, target.environment["torch"])
        if shared and known:
            likely = "A known fault in torch: a correct control backend fails in the same way."
            return replace(result, status=Status.UPSTREAM, likely=likely, note=known.report)
        if shared:
            return replace(result, status=Status.ERROR, likely=_UNEXPLAINED)
        return _excused(replace(result, note=known.report if known else result.note), target)
    if refusals := [*records["unsupported"], *([str(found)] if found else [])]:
        return replace(result, status=Status.UNSUPPORTED, message=refusals[0])
    if result.trials == 0:
        return replace(result, status=Status.ERROR, message="The check judged nothing.")
    if check.id in target.known_failures:
        message = "It is listed as a known failure, but it passes. Take it off the list."
        return replace(result, status=Status.FAIL, outcome=Outcome.OTHER, message=message)
    return result


def _excused(failed: CheckResult, target: Description) -> CheckResult:
    if failed.id in target.known_failures:
        reason = target.known_failures[failed.id]
        return replace(failed, status=Status.KNOWN_FAILURE, note=reason or failed.note)
    if not is_required(failed.guarantee, target.claims):
        return replace(failed, status=Status.ABSENT)
    return failed
