import random
import re

import pytest

from tests.reference.scripts import python, torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return torchrun(2, "examples/training/train.py", tmp_path_factory.mktemp("whole")).split()[-1]


@pytest.mark.parametrize(("medium", "engine", "kills"), [("local", "dcp", 2), ("s3", "native", 1)])
def test_training_ends_bit_identical_after_sigterm_and_kills(
    request, tmp_path, medium, engine, kills
):
    folder = tmp_path
    if medium == "s3":
        pytest.importorskip("torch_checkpointing")
        folder = f"s3://{request.getfixturevalue('moto').bucket}/run"
    expected = request.getfixturevalue("uninterrupted")
    settings = f"--kills={kills}", f"--seed={random.Random(medium).randrange(1000)}"
    script = "examples/training/survive_kills.py"
    output = python(script, folder, f"--engine={engine}", f"--expect={expected}", *settings)
    assert re.search(r"SIGTERM, and stopped (\d+)\nresumed \1;", output)
    assert output.count("killed after") == kills
    assert re.search(rf"resumed \d+; digest {expected}\nbit-identical", output)
