import re

import pytest

from tests.reference.scripts import python


@pytest.mark.slow
def test_training_ends_bit_identical_after_sigterm_and_kills(tmp_path):
    output = python("examples/training/survive_kills.py", tmp_path, "--kills=2", "--seed=1")
    assert re.search(r"SIGTERM, and stopped (\d+)\nresumed \1;", output)
    assert output.count("killed after") == 2
    assert re.search(r"resumed \d+; digest \w+\nbit-identical", output)
