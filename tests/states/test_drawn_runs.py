import copy

import numpy
import pytest

from conformance.findings import Violation
from conformance.states.drawn_runs import (
    OBJECTS,
    OPTIMIZERS,
    QUANTIZED,
    TRAITS,
    VALUES,
    DrawnRun,
    RunRecipe,
)
from conformance.states.stamped import Stamp

every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)
some_traits = pytest.mark.parametrize(
    "traits", [(), ("bfloat16",), TRAITS], ids=["plain", "bf16", "all"]
)


def trained(recipe, step=3):
    (run := DrawnRun(recipe, seed=0)).train_to(Stamp(step))
    return run


def restored_by_torch(recipe):
    run = DrawnRun(recipe, seed=1)
    for name, state in trained(recipe).states.items():
        run.states[name].load_state_dict(copy.deepcopy(state.state_dict()))
    return run


@every_optimizer
@some_traits
def test_a_run_has_resumed_if_exact_or_as_torch_restores_it_but_not_with_older_moments(
    traits, optimizer
):
    recipe = RunRecipe(traits, optimizer, tuple(VALUES))
    trained(recipe).must_have_resumed(trained(recipe))
    (run := restored_by_torch(recipe)).must_have_resumed(trained(recipe))

    older = trained(recipe, step=2).states["optimizer"].state_dict()
    groups = run.states["optimizer"].state_dict()["param_groups"]
    run.states["optimizer"].load_state_dict(older | {"param_groups": groups})
    with pytest.raises(Violation, match="moments"):
        run.must_have_resumed(trained(recipe))


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_has_resumed_as_a_copy_but_not_from_an_older_step(name):
    recipe = RunRecipe(values=(name,))
    (run := restored_by_torch(recipe)).must_have_resumed(trained(recipe))

    if name == "NumPy generator" and numpy.__version__ < "2":
        pytest.skip("a copy forgets its children, in which alone the steps differ")
    older = trained(recipe, step=2).states["train_state"].state_dict()
    run.states["train_state"].load_state_dict(older | {"step": 3})
    with pytest.raises(Violation, match=name):
        run.must_have_resumed(trained(recipe))


def test_quantized_weights_are_compared_by_their_levels():
    recipe = RunRecipe((QUANTIZED,))
    (run := restored_by_torch(recipe)).must_have_resumed(trained(recipe))

    run.states["model"].table.levels[1, 2] += 1
    with pytest.raises(Violation, match="table"):
        run.must_have_resumed(trained(recipe))
