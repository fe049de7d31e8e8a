"""A claim that its medium cannot show would leave a reference implementation `partial`."""

import pytest


@pytest.mark.parametrize(
    "target", ["reference", "reference-s3", "reference-manager", "reference-manager-s3"]
)
def test_each_claim_of_the_reference_has_a_check(open_runner, target):
    with open_runner(target) as runner:
        described = runner.description
    assert described.claims
    assert set(described.claims) <= {check.guarantee for check in described.checks}
