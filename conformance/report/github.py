"""Point GitHub's annotations and job summary to the line of the repository where a check failed."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from conformance import frames
from conformance.report import digest
from conformance.report.text import headline, inert
from conformance.results import CheckResult, Report


def place(result: CheckResult) -> tuple[str, int] | None:
    """The innermost frame that is in the checkout, or was installed from it."""
    root = Path(os.environ.get("GITHUB_WORKSPACE") or os.getcwd()).resolve()
    for name, line, _ in filter(None, map(frames.parsed, result.traceback.splitlines()[::-1])):
        if package := frames.package_of(name):
            inside = package + name.partition(f"-packages/{package}")[2]
            found = [folder / inside for folder in (root, *sorted(root.glob("[!.]*/")))]
        else:
            found = [Path(name).resolve()]
        for file in found:
            if file.is_relative_to(root) and file.is_file():
                return str(file.relative_to(root)), line
    return None


def link(file: str, line: int) -> str:
    parts = [os.environ.get(f"GITHUB_{name}") for name in ("SERVER_URL", "REPOSITORY", "SHA")]
    return "{}/{}/blob/{}".format(*parts) + f"/{quote(file)}#L{line}" if all(parts) else ""


def annotate(report: Report) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    for result in filter(digest.fails_the_run, digest.findings(report)):
        where = dict(zip(("file", "line"), place(result) or (), strict=False))
        options = {**where, "title": headline(result)}
        words = ",".join(f"{k}={_escaped(str(v), ':,')}" for k, v in options.items())
        print(f"::error {words}::{_escaped(f'{result.rule} {result.message}')}")


def _escaped(text: str, more: str = "") -> str:
    plain = inert(text).encode("ascii", "backslashreplace").decode()
    return re.sub(f"[%\n{more}]", lambda found: f"%{ord(found[0]):02X}", plain)
