"""`compare`: several reports side by side, and regressions from a baseline."""

import argparse
import sys

from conformance.report.comparison import Comparison, closing_lines, side_by_side
from conformance.report.digest import one_line
from conformance.report.markdown import comparison_markdown
from conformance.report.pages import comparison_page
from conformance.report.stored import read_report
from conformance.report.text import inert

_STYLES = {"good": "green", "bad": "bold red", "warn": "yellow", "plain": ""}
_UNLIMITED = 100_000


def compare(arguments: argparse.Namespace) -> int:
    baseline = None if arguments.baseline is None else read_report(arguments.baseline)
    comparison = side_by_side([(name, read_report(name)) for name in arguments.reports], baseline)
    if arguments.format == "text":
        _show(comparison)
    else:
        render = comparison_page if arguments.format == "html" else comparison_markdown
        sys.stdout.buffer.write(render(comparison).encode())  # UTF-8, whatever the locale
    return 1 if comparison.regressions else 0


def _show(comparison: Comparison) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED, highlight=False)

    def text(words: str, style: str = "") -> Text:
        encoded = inert(one_line(words)).encode(console.encoding, "backslashreplace")
        return Text(encoded.decode(console.encoding), style)

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in ("", *comparison.columns):
        table.add_column(text(column), overflow="fold")
    for title, rows in comparison.sections.items():
        table.add_row(text(title, "bold"))
        for name, cells in rows.items():
            table.add_row(text(f"  {name}"), *(text(c.text, _STYLES[c.tone]) for c in cells))
    console.print(table, "")
    for line in closing_lines(comparison):
        console.print(text(line), soft_wrap=True)
    for line in comparison.regressions or ():
        console.print(text(f"  {line}", _STYLES["bad"]), soft_wrap=True)
