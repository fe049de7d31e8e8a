from dataclasses import replace

import pytest

from conformance.report.files import Destinations
from conformance.results import Outcome, Status, Verdict
from tests.report.samples import GREEN, HOSTILE, PASSED, SCHEMA_1, SHOWN, failing


def with_check(status, outcome=None):
    checks = (replace(PASSED, status=Status(status), outcome=outcome),) if status else ()
    return replace(GREEN, verdict=Verdict.FAILING, checks=checks)


@pytest.mark.parametrize(
    ("was", "now", "worse"),
    [
        ("pass", "pass", False),
        ("pass", "upstream", False),
        ("pass", "fail", True),
        ("pass", "known-failure", True),
        ("pass", "unsupported", True),
        ("pass", "absent", True),
        ("pass", "not-run", True),
        ("pass", None, True),
        ("upstream", "fail", True),
        ("fail", "fail", False),
        ("fail", "pass", False),
        ("fail", None, False),
        ("not-run", "fail", True),
        (None, "fail", True),
        (None, "absent", False),
    ],
)
def test_a_check_regresses(compare, was, now, worse):
    status, output = compare(with_check(now), "--baseline", with_check(was))
    assert status == worse
    assert (f"roundtrip.tensors was {was or 'missing'}, and is" in output) == worse


@pytest.mark.parametrize(
    ("was", "now", "says"),
    [
        (GREEN, replace(GREEN, verdict=Verdict.PARTIAL), "was conformant, and is partial"),
        (GREEN, replace(GREEN, guarantees={"atomic-overwrite": False}), "now does not hold"),
        (GREEN, replace(GREEN, guarantees={}), "now was not measured"),
        (with_check("fail", Outcome.HANG), with_check("fail", Outcome.WRONG_DATA), "(wrong-data)"),
    ],
)
@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_each_format_names_the_regression(compare, was, now, says, form):
    status, output = compare(now, "--baseline", was, "--format", form)
    assert (status, says in output) == (1, True)
    assert compare(was, "--baseline", now, "--format", form)[0] == 0


def test_without_a_baseline_a_failing_report_is_no_error(compare, tmp_path):
    Destinations(None, str(tmp_path / "out")).write(GREEN)
    status, output = compare(tmp_path / "out", failing(), SCHEMA_1)
    rows = [line.split() for line in output.splitlines()]
    assert status == 0
    assert rows[0] == ["acme", "plain", "huggingface"]
    assert ["verdict", "conformant", "failing", "failing"] in rows
    assert ["crash.fail", "-", "fail", "(wrong-data)", "-"] in rows


def test_reports_of_one_target_are_told_apart_by_file(compare):
    head = compare(GREEN, GREEN)[1].splitlines()[0]
    assert "0.json)" in head
    assert "1.json)" in head


def test_text_cannot_drive_the_terminal(compare):
    output = compare(failing(HOSTILE), "--baseline", GREEN)[1]
    assert SHOWN in output
    assert output.replace("\n", "").isprintable()
