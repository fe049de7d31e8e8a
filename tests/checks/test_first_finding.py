"""The first failure that a user reads names the cause."""

import itertools

import pytest

from conformance.checks import catalogue
from tests.planted import all_faults

pytestmark = [pytest.mark.slow, pytest.mark.long]

# A planted fault, and the simpler check that shows the same mistake.
SIMPLER = {}


def label(fault):
    return f"{fault.check}-{fault.target.partition(':')[2]}"


@pytest.mark.parametrize("fault", all_faults(), ids=label)
def test_no_earlier_check_fails_for_another_cause(run_checks, fault):
    """test_planted.py holds that its own check fails. The earlier ones run on fewer cases."""
    earlier = {*itertools.takewhile(lambda check: check != fault.check, catalogue())}
    results = run_checks(
        fault.target,
        profile="quick",
        timeout=min(fault.timeout, 10),
        pick=lambda check: check.id in earlier and not check.guarantee,
        stop=True,
    )
    first = next((result for result in results.values() if result.status == "fail"), None)
    assert (first and first.id) == SIMPLER.get(label(fault)), first and first.message
