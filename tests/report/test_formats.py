import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from conformance.report.badge import badge_json, badge_svg
from conformance.report.comparison import side_by_side
from conformance.report.junit import junit
from conformance.report.markdown import comparison_markdown, summary
from conformance.report.pages import comparison_page, report_page
from conformance.results import Verdict
from tests.report.samples import GREEN, HOSTILE, SHOWN, failing


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.structure, self.text = [], ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def compared(report):
    return side_by_side([(report.target, report)] * 2, GREEN)


@pytest.mark.parametrize(
    "render",
    [
        report_page,
        lambda report: rendered(summary(report)),
        lambda report: comparison_page(compared(report)),
        lambda report: rendered(comparison_markdown(compared(report))),
    ],
    ids=["html", "markdown", "compared html", "compared markdown"],
)
def test_text_stays_text_on_a_page(render):
    hostile, plain = Page(render(failing(HOSTILE))), Page(render(failing()))
    assert hostile.structure == plain.structure
    assert SHOWN in hostile.text
    assert "\\x00\\x1b[31m" in hostile.text
    assert "1,235" in plain.text


@pytest.mark.parametrize("render", [junit, badge_svg])
def test_text_stays_text_in_xml(render):
    hostile, plain = (ElementTree.fromstring(render(failing(t)).encode()) for t in (HOSTILE, "x"))
    assert [each.tag for each in hostile.iter()] == [each.tag for each in plain.iter()]
    assert "document.title" in "".join(hostile.itertext())


@pytest.mark.parametrize("verdict", Verdict)
def test_only_conformant_is_green(verdict):
    report = replace(GREEN, verdict=verdict)
    endpoint = json.loads(badge_json(report))
    assert endpoint.keys() == {"schemaVersion", "label", "message", "color"}
    assert endpoint["message"] == f"{verdict} 1/1 | torch 2.13.0"
    assert endpoint["message"] in badge_svg(report)
    green = verdict is Verdict.CONFORMANT
    assert ("green" in endpoint["color"], "#44cc11" in badge_svg(report).lower()) == (green, green)


def test_junit_fails_only_what_fails_the_run():
    suite = ElementTree.fromstring(junit(failing()).encode()).find("testsuite")
    counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == ["11", "3", "1", "6"]


def test_junit_shows_an_interrupted_run_as_an_error():
    report = replace(GREEN, verdict=Verdict.ERROR, caveats=("The run was interrupted.",))
    error = ElementTree.fromstring(junit(report).encode()).find(".//error")
    assert "The run was interrupted." in error.text


def test_a_timeline_that_several_checks_carry_is_drawn_once():
    assert [tag for tag, _ in Page(report_page(failing())).structure].count("figure") == 2


def test_a_summary_of_huge_messages_fits_a_job_summary():
    report = failing()
    checks = [replace(report.checks[1], id=f"a.{n}", message="😀 " * 9000) for n in range(100)]
    assert len(summary(replace(report, checks=tuple(checks))).encode()) < 1 << 20


def test_importing_the_reports_loads_no_heavy_package():
    code = "import sys, conformance.report.files, conformance.commands.compare; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "jinja2", "jsonschema", "anybadge"} & set(loaded.stdout.split())
