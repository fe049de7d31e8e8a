"""How a check says that its rule was broken, or that it could not tell."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from conformance.frames import Frame, frames_of
from conformance.masking import shortened
from conformance.results import Outcome

_MESSAGE_LIMIT = 500
LISTENERS: list[Callable[[str, BaseException, list[Frame]], object]] = []  # of `describe`


class Finding(Exception):
    """The end of a check, other than a pass."""


class NotRun(Finding):
    """The rule could not be tried. The message gives the reason and the remedy."""


class Unsupported(Finding):
    """The backend refused, at save, something that it declared as a limit."""


class Broken(Finding):
    """The harness failed."""


@dataclass(eq=False)
class Violation(Finding):
    """The rule does not hold."""

    outcome: Outcome
    happened: str
    likely: str = ""  # replaces the check's own guess at the cause
    details: tuple[str, ...] = ()
    example: str = ""
    signature: str = ""  # equal for two backends that fail "the same way"
    staging: bool = False  # the fault lies in the copy that async_save takes

    def __str__(self) -> str:
        return self.happened

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, f.name) for f in fields(self))

    def after(self, story: str) -> "Violation":
        """The same violation, told after what led to it."""
        return replace(self, happened=f"{story} {self.happened}")


def require(condition: object, happened: str, outcome: Outcome = Outcome.OTHER) -> None:
    if not condition:
        raise Violation(outcome, happened, signature=happened)


def raise_worst(violations: Iterable[Violation]) -> None:
    """Raise the first of the worst, if there is any."""
    for violation in sorted(violations, key=lambda v: v.outcome.order):
        raise violation


@contextmanager
def after(story: str) -> Iterator[None]:
    """Put `story` before any violation found inside."""
    try:
        yield
    except Violation as violation:
        raise violation.after(story) from None


def root_cause(error: BaseException, stack: Any = ()) -> tuple[BaseException, Any]:
    """The backend's own exception and its stack, out of the CheckpointException that has them."""
    failures = getattr(error, "failures", None)
    if isinstance(failures, dict) and failures:
        return root_cause(*failures[min(failures)])
    # If a stream's write raises, torch.save raises again as it closes, with only a position.
    if error.__context__ and "unexpected pos" in str(error):
        return error.__context__, ()
    return error, stack


def describe(error: BaseException) -> str:
    """One line for an exception. By that line, a finding that quotes it gets its frames."""
    cause, stack = root_cause(error)
    text = " ".join("".join(traceback.format_exception_only(type(cause), cause)).split())
    text = shortened(text, _MESSAGE_LIMIT)
    for listener in LISTENERS:
        listener(text.rstrip("."), cause, frames_of(cause, stack))
    return text


def raised(outcome: Outcome, what: str, error: BaseException) -> Violation:
    signature = type(root_cause(error)[0]).__name__
    return Violation(outcome, f"{what} raised {describe(error).rstrip('.')}.", signature=signature)
