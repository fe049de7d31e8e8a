"""Mutate a correct backend with Cosmic Ray, and see which mutants the suite tells from it.

Arguments: "torch" or "reference", and optionally the ids of the only mutants to try. A mutant is
killed if any check that the original passes does not pass. Only lines that saves and loads on CPU
reach are mutated, once each, and 80 of them are tried. Survivors must have a
reason in harmless_mutants.txt.
"""

import ast
import hashlib
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import parso
import torch
import torch.distributed.checkpoint as dcp
from cosmic_ray.ast import ast_nodes
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.operator import Operator
from cosmic_ray.plugins import get_operator, operator_names

import reference_impl
from conformance.drivers.hooks import PlannerError
from conformance.errors import UsageError
from conformance.results import Status
from conformance.run.host import Host
from conformance.run.imports import describe
from conformance.run.runner import Runner
from conformance.settings import Settings, TargetName

_MUTANTS = 80
HARMLESS = Path(__file__).with_name("harmless_mutants.txt")
SUBJECTS = {
    "torch": (dcp.FileSystemWriter, dcp.FileSystemReader, Path(dcp.filesystem.__file__)),
    "reference": (
        reference_impl.ReferenceWriter,
        reference_impl.ReferenceReader,
        Path(reference_impl.__file__).parent,
    ),
}


class RemoveCall(Operator):
    """Cosmic Ray has no operator for the forgotten flush, fsync or seek."""

    def mutation_positions(self, node: Any) -> Iterator[Any]:
        if node.type == "atom_expr" and node.parent.type == "simple_stmt":
            yield node.start_pos, node.end_pos

    def mutate(self, node: Any, index: int) -> Any:
        return parso.python.tree.Keyword("pass", node.start_pos, node.get_first_leaf().prefix)

    @classmethod
    def examples(cls) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Mutant:
    id: str
    file: Path
    source: str
    change: str


def lines_reached(writer: Any, reader: Any) -> set[tuple[str, int]]:
    reached = set()

    def note(frame: Any, event: str, _: object) -> Any:
        reached.add((frame.f_code.co_filename, frame.f_lineno))
        return note

    state = {"a": torch.ones(3, 2).t(), "b": torch.ones(9)[2:], "step": 1}
    failing = PlannerError("b").attach(dcp.DefaultSavePlanner())
    with tempfile.TemporaryDirectory() as folder:
        threading.settrace(note)
        sys.settrace(note)
        with suppress(BaseException):
            dcp.save(state, storage_writer=writer(folder), planner=failing)
        dcp.save(state, storage_writer=writer(folder), checkpoint_id=f"{folder}/new")
        dcp.async_save(state, storage_writer=writer(f"{folder}/new")).result()
        dcp.load(state, storage_reader=reader(folder), checkpoint_id=f"{folder}/new")
        sys.settrace(None)
        threading.settrace(None)
    return reached


def mutants(file: Path, lines: set[int]) -> Iterator[Mutant]:
    code, places = file.read_text(), dict[Any, list[tuple[Operator, int]]]()
    tree = ast.parse(code)
    typed = [getattr(n, name, None) for n in ast.walk(tree) for name in ("annotation", "returns")]
    spans = [((n.lineno, n.col_offset), (n.end_lineno, n.end_col_offset)) for n in typed if n]
    kinds = (get_operator(name) for name in operator_names())
    nodes = list(ast_nodes(parso.parse(code)))
    for operator in [RemoveCall(), *(kind() for kind in kinds if not kind.arguments())]:
        found = (span for node in nodes for span in operator.mutation_positions(node))
        for occurrence, span in enumerate(found):
            if span[0][0] in lines and not any(a <= span[0] < b for a, b in spans):
                places.setdefault(span[0][0], []).append((operator, occurrence))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    for line, choices in sorted(places.items()):
        before = code.splitlines()[line - 1].strip()
        if before.startswith("@"):  # a missing decorator fails at once, and tests nothing
            continue
        source = mutate_code(code, *random.Random(before).choice(choices))
        change = f"{before}  ->  {source.splitlines()[line - 1].strip()}"
        inside = [f.name for f in functions if f.lineno <= line <= (f.end_lineno or 0)] or [""]
        digest = hashlib.sha256(change.encode()).hexdigest()[:4]
        yield Mutant(f"{file.stem}.{inside[-1]}.{digest}", file, source, change)


def failing(host: Host, subject: str, mutant: Mutant | None, ignored: set[str]) -> Iterator[str]:
    """The checks that it does not pass, as they are found."""
    writer, reader, original = SUBJECTS[subject]
    with tempfile.TemporaryDirectory() as folder:
        if original.is_dir():
            shutil.copytree(
                original, Path(folder, "mutant"), ignore=shutil.ignore_patterns("__py*")
            )
            copy = Path(
                folder, "mutant", (mutant.file if mutant else original).relative_to(original)
            )
        else:
            shutil.copy(original, copy := Path(folder, "mutant.py"))
        if mutant:
            copy.write_text(mutant.source)
        for file in Path(folder).rglob("*.py"):
            file.write_text(file.read_text().replace("reference_impl", "mutant"))
        classes = {"writer": f"mutant:{writer.__name__}", "reader": f"mutant:{reader.__name__}"}
        name, settings = TargetName(**classes, folder=folder), Settings(timeout=15)
        try:
            described = describe(host.site, name, settings)
            with Runner(host.site, name, settings, described) as runner:
                runner.inspect()
                for check in (each for each in described.checks if each.id not in ignored):
                    if runner.grade(check, runner.gather(check.id)).status is not Status.PASS:
                        yield check.id
        except UsageError:
            yield "wrong usage"


def main(subject: str, *only: str) -> None:
    writer, reader, original = SUBJECTS[subject]
    reached = lines_reached(writer, reader)
    files = sorted(original.rglob("*.py")) if original.is_dir() else [original]
    found = (m for f in files for m in mutants(f, {n for name, n in reached if name == str(f)}))
    drawn = random.Random(0).sample(list({each.id: each for each in found}.values()), _MUTANTS)
    chosen = [each for each in drawn if not only or each.id in only]
    harmless = {line.split()[0] for line in HARMLESS.read_text().splitlines() if line}
    survivors = []
    with Host(Settings()) as host:
        host.server("local")
        ignored = set(failing(host, subject, None, set()))
        for mutant in chosen:
            killer = next(failing(host, subject, mutant, ignored), "")
            survivors += [] if killer else [mutant.id]
            print(f"{killer or 'SURVIVED':<42} {mutant.id:<44} {mutant.change}", flush=True)
    unexplained = [each for each in survivors if each not in harmless]
    print(f"{len(chosen) - len(survivors)} of {len(chosen)} killed; unexplained: {unexplained}")
    sys.exit(bool(unexplained))


if __name__ == "__main__":
    main(*sys.argv[1:])
