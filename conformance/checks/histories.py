"""Run a Hypothesis state machine, and cut a history that fails down to a short one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from hypothesis.strategies import SearchStrategy

from conformance.drivers.workspace import Workspace
from conformance.findings import Violation
from conformance.process import channel

_MOST_REPLAYS = 40  # bounds how short the history gets, never whether a check fails


@dataclass(frozen=True)
class Action:
    method: str
    argument: Any

    def __str__(self) -> str:
        return f"{self.method}({'' if self.argument is None else repr(self.argument)})"


class World(ExitStack):
    """The target beside its model. Each action is a method, and is valid in every state."""

    @abstractmethod
    def conclude(self) -> None:
        """The last comparison of a history."""


class _Failed(BaseException):
    """Not an Exception, so that Hypothesis lets it through."""


def explore(
    workspace: Workspace,
    new_world: Callable[[], World],
    actions: dict[str, SearchStrategy[Any]],
    *,
    histories: int,
    length: int,
) -> None:
    """`actions` gives the argument of each method of the world."""
    failed: list[tuple[list[Action], Violation]] = []

    class Machine(RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.history: list[Action] = []
            self.world = new_world()

        def judge(self, step: Callable[[], object]) -> None:
            channel.record("example", _shown(self.history))
            try:
                step()
            except Violation as violation:
                failed.append((self.history, violation))
                raise _Failed from None

        def teardown(self) -> None:
            with self.world:
                if self.history and not failed:
                    self.judge(self.world.conclude)
                    workspace.trial(_shown(self.history))

    for method, arguments in actions.items():
        setattr(Machine, method, rule(argument=arguments)(_rule_for(method)))
    settings = hypothesis.settings(
        max_examples=histories,
        stateful_step_count=length,
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=(hypothesis.Phase.generate,),
        verbosity=hypothesis.Verbosity.quiet,
    )
    with suppress(_Failed):
        run_state_machine_as_test(hypothesis.seed(workspace.seed)(Machine), settings=settings)
    if failed:
        history, violation = _shrink(new_world, *failed[0])
        story = f"After {', '.join(map(str, history)) or 'no action'}:"
        raise replace(violation.after(story), example=_shown(history))
    channel.record("example", "")


def _rule_for(method: str) -> Callable[[Any, Any], None]:
    def act(machine: Any, argument: Any) -> None:
        machine.history.append(Action(method, argument))
        machine.judge(lambda: getattr(machine.world, method)(argument))

    act.__name__ = method
    return act


def _shrink(
    new_world: Callable[[], World], history: list[Action], violation: Violation
) -> tuple[list[Action], Violation]:
    """Drop runs of actions. Hypothesis's own shrinker needs hundreds of these costly replays."""
    replays = 2 if violation.outcome == "hang" else _MOST_REPLAYS
    size = max(1, len(history) // 2)
    while size and replays:
        start, length = 0, len(history)
        while start < len(history) and replays:
            shorter = history[:start] + history[start + size :]
            replays -= 1
            found = _replay(new_world, shorter)
            if found and found.outcome is violation.outcome:
                history, violation = shorter, found
            else:
                start += size
        if size > 1 or len(history) == length:
            size //= 2
    return history, violation


def _replay(new_world: Callable[[], World], history: Sequence[Action]) -> Violation | None:
    try:
        with new_world() as world:
            for action in history:
                getattr(world, action.method)(action.argument)
            world.conclude()
    except Violation as violation:
        return violation
    return None


def _shown(history: Sequence[Action]) -> str:
    return "\n".join(map(str, history))
