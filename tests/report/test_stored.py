import dataclasses
import json

import jsonschema
import pytest

from conformance import results
from conformance.report.stored import SCHEMA_FILE, as_json, read_report
from tests.report.samples import GREEN, HOSTILE, SCHEMA_1, failing

SCHEMA = json.loads(SCHEMA_FILE.read_bytes())
LEAST = {
    "schema": 1,
    "target": "acme",
    "verdict": "failing",
    "seed": 0,
    "profile": "default",
    "environment": {"torch": "2.13.0"},
    "guarantees": {"atomic-overwrite": True, "durable": None},
    "checks": [
        {"id": "a.b", "level": "required", "status": "fail", "outcome": "hang", "message": "x"},
        {"id": "a.c", "level": "guarantee", "status": "pass", "outcome": None, "trials": 1},
    ],
}


def read(tmp_path, data):
    file = tmp_path / "r.json"
    file.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return read_report(str(file))


def test_the_schema_describes_every_field_and_word():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    top, check = SCHEMA["properties"], SCHEMA["$defs"]["check"]["properties"]
    moment = SCHEMA["$defs"]["timeline"]["properties"]["moments"]["items"]["properties"]
    for described, kind in ((top, results.Report), (check, results.CheckResult)):
        assert set(described) == {field.name for field in dataclasses.fields(kind)}
    assert top["schema"]["const"] == results.SCHEMA
    assert top["verdict"]["enum"] == list(results.Verdict)
    assert check["status"]["enum"] == list(results.Status)
    assert check["outcome"]["enum"] == [*results.Outcome, None]
    assert moment["restart"]["enum"] == list(results.Restart)


def test_a_report_reads_back_as_it_was(tmp_path):
    assert read(tmp_path, as_json(failing(HOSTILE)).encode()) == failing(HOSTILE)


def test_a_report_of_the_first_release_is_still_read():
    report = read_report(str(SCHEMA_1))
    assert (report.target, report.verdict, report.schema) == ("huggingface", "failing", 1)
    assert report.guarantees["atomic-overwrite"] is False
    assert any(check.timelines for check in report.checks)
    assert any(check.reproducer for check in report.checks)


def test_the_fixed_fields_are_enough_and_unknown_ones_are_ignored(tmp_path):
    report = read(tmp_path, LEAST)
    assert (report.passed, report.required) == (0, 1)
    more = {**LEAST, "new": [1], "checks": [{**check, "new": {}} for check in LEAST["checks"]]}
    assert read(tmp_path, more) == report


def test_a_whole_number_may_have_a_point(tmp_path):
    assert repr(read(tmp_path, {**LEAST, "required": 12.0}).required) == "12"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_report_is_read_as_people_save_it(tmp_path, encoding):
    report = dataclasses.replace(GREEN, target="é權")
    text = json.dumps(json.loads(as_json(report)), indent=1, ensure_ascii=False)
    assert read(tmp_path, f"\n{text}\n\x1a".replace("\n", "\r\n").encode(encoding)) == report


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "is empty"),
        (b"<html>", "is not JSON"),
        (b"\x89PNG\xff\xfe\xfd", "is not Unicode text"),
        (as_json(GREEN).encode()[:90], "is damaged: it is not valid JSON"),
        (b"[" * 100_000, "is damaged: it is not valid JSON"),
        ([LEAST], "is not a report of dcp-conformance"),
        ({"schemaVersion": 1, "label": "x"}, "is not a report of dcp-conformance"),
        ({"schema": "other"}, "is not a report of dcp-conformance"),
        ({"schema": 2}, "newer than schema 1"),
        ({**LEAST, "schema": True}, "is damaged at schema"),
        ({**LEAST, "verdict": "great"}, "is damaged at verdict: 'great'"),
        ({**LEAST, "seconds": float("nan")}, "NaN is not a number"),
        ({**LEAST, "checks": [{"id": "a", "level": "required"}]}, "checks[0]: 'status'"),
        ({**LEAST, "checks": LEAST["checks"] * 2}, "'a.b' 2 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_report_is_wrong_usage(tmp_path, compare, data, says):
    file = tmp_path / "bad.json"
    file.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    status, output = compare(file)
    assert status == 2
    assert str(file) in output
    assert says in output


def test_a_folder_without_a_report_is_wrong_usage(tmp_path, compare):
    status, output = compare(tmp_path)
    assert status == 2
    assert "report.json: No such file" in output
