"""Drawn states, which change between saves."""

from conformance import compat, profiles
from conformance.adapter import Location
from conformance.checks import conditions
from conformance.checks.examples import for_all
from conformance.checks.registry import check
from conformance.drivers.manager import ManagerDriver
from conformance.drivers.trainer import Trainer, attempt
from conformance.findings import after
from conformance.profiles import MIB
from conformance.results import Cost
from conformance.states.drawn_runs import (
    OBJECTS,
    QUANTIZED,
    SAVED_COMPILED,
    TRAITS,
    VALUES,
    DrawnRun,
    RunRecipe,
    run_recipes,
)
from conformance.states.stamped import Stamp

_STEPS = 3
_UNUSUAL = (
    RunRecipe((QUANTIZED,)),
    RunRecipe((*TRAITS, SAVED_COMPILED)),
    RunRecipe(values=tuple(name for name in OBJECTS if "generator" in name)),
)


def _save(manager: ManagerDriver, at: Location, recipe: RunRecipe, background: bool) -> int:
    """Returns the last step that was acknowledged."""
    trainer = Trainer(manager.adapter, at, manager.placement, DrawnRun(recipe, seed=0))
    for step in range(_STEPS):
        if not step and attempt(lambda: trainer.open(2, background)):
            return 0
        if attempt(lambda: trainer.store(Stamp(step + 1))):  # noqa: B023
            attempt(trainer.close)
            return step
    trainer.close()
    return _STEPS


def _resume(manager: ManagerDriver, at: Location, recipe: RunRecipe, step: int) -> None:
    resumed, expected = DrawnRun(recipe, seed=1), DrawnRun(recipe, seed=0)
    (trainer := Trainer(manager.adapter, at, manager.placement, resumed)).open(2, False)
    if (loaded := trainer.load()).error and recipe.may_be_refused:
        return
    expected.train_to(loaded.must_be(Stamp(step), Stamp(step + 1)))
    resumed.must_have_resumed(expected)


def _at_thresholds(manager: ManagerDriver) -> list[RunRecipe]:
    found = manager.thresholds()
    sizes = manager.sample([n for n in found.tried_as("bytes") if 256 <= n <= 64 * MIB], 4)
    counts = [n for n in found.tried_as("items") if n <= 1100][-1:]
    around = (RunRecipe(sizes=(n + 1,) if n > 8 * MIB else (n - 1, n, n + 1)) for n in sizes)
    return [*around, *(RunRecipe(sizes=(4,) * (count + 1)) for count in counts)]


@check(
    "manager.any-state-resumes",
    likely="The structure is taken from the new job's objects or from the first save, names are"
    " rewritten, or a value that seems unchanged is not stored again.",
    preload=compat.COMPILER,
    only_if=conditions.STORES_PLAIN_VALUES,
    extends=["manager.resumes-real-training"],
    cost=Cost.HIGH,
)
def any_state_resumes(manager: ManagerDriver) -> None:
    """Whatever state a manager has saved, a new job gets it back as `torch.load` would give it.

    Models are drawn with frozen, tied, quantized and wrapped layers, and with buffers as large and
    as many as the numbers in the manager's code. The loop's values grow, shrink, appear and change
    their types over three saves. A save may refuse a state. A load may refuse only what torch would
    by default: an object such as a random generator, or a model that is compiled in just one job.
    """

    def save_and_resume(recipe: RunRecipe) -> None:
        at, background = manager.folder(), manager.modes[-1]
        with manager.unopened(background, host=0) as job:
            step = job.do(lambda: _save(manager, at, recipe, background))
        if step:
            with after(f"Step {step} was saved."), manager.unopened(host=0) as job:
                job.do(lambda: _resume(manager, at, recipe, step))
        manager.discard(at)

    names, some = [*VALUES], manager.amount(profiles.FIXED_RUNS)
    fixed = [RunRecipe(TRAITS[n::some], values=tuple(names[n::some])) for n in range(some)]
    examples = [
        *fixed,
        *_UNUSUAL[: manager.amount(profiles.UNUSUAL_RUNS)],
        *_at_thresholds(manager),
    ]
    for_all(manager, save_and_resume, examples, run_recipes(), count=profiles.EXAMPLES_OF_RUNS)
