"""Find a project's writers, readers and managers by reading its source, which is never run."""

import ast
import difflib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SKIPPED = re.compile(r"^\.|^(build|dist|node_modules|site-packages|tests?|__pycache__)$")
_BASES = {
    "writer": r"(Storage|FileSystem|Fsspec|Reference)Writer",
    "reader": r"(Storage|FileSystem|Fsspec|Reference)Reader",
}
_METHODS = {"writer": {"write_data", "finish"}, "reader": {"read_data", "read_metadata"}}
_LOCATION = re.compile(r"path|dir|folder|root|ur[il]|location|checkpoint_id|prefix|name")


@dataclass(frozen=True)
class Found:
    role: str
    module: str
    name: str
    parameters: dict[str, bool]  # whether each is required
    imports: frozenset[str]
    folder: Path  # from which its module is imported
    methods: frozenset[str]

    @property
    def location(self) -> str:
        """The parameter that takes it."""
        named = (each for each in self.parameters if _LOCATION.search(each))
        return next(named, next(iter(self.parameters), ""))


def discover(project: Path) -> list[Found]:
    classes = [(file, tree, node) for file, tree in _sources(project) for node in tree.body]
    nodes = {node.name: node for *_, node in classes if isinstance(node, ast.ClassDef)}
    found = []
    for file, tree, node in classes:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            family, bases = _family(node, nodes)
            functions = [f for each in family for f in each.body if isinstance(f, ast.FunctionDef)]
            methods = frozenset(function.name for function in functions)
            if (role := _role(node.name, bases, methods)) and not _is_abstract(node):
                folder, module = _module(file, project)
                init = next((each for each in functions if each.name == "__init__"), None)
                parts = (_parameters(init), _imports(tree), folder, methods)
                found.append(Found(role, module, node.name, *parts))
    return found


def reader_for(writer: Found, found: list[Found]) -> Found | None:
    def likeness(reader: Found) -> tuple[float, bool]:
        names = writer.name.replace("Writer", "Reader"), reader.name
        return difflib.SequenceMatcher(None, *names).ratio(), reader.module == writer.module

    return max((each for each in found if each.role == "reader"), key=likeness, default=None)


def _sources(project: Path) -> Iterator[tuple[Path, ast.Module]]:
    for folder, folders, names in os.walk(project):
        is_venv = (Path(folder, each, "pyvenv.cfg").exists() for each in folders)
        kept = (f for f, venv in zip(folders, is_venv, strict=True) if not venv)
        folders[:] = sorted(each for each in kept if not _SKIPPED.search(each))
        for file in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            with suppress(SyntaxError, ValueError, OSError):
                if not file.name.startswith("test_"):
                    yield file, ast.parse(file.read_bytes())


def _family(node: ast.ClassDef, nodes: dict[str, ast.ClassDef]) -> tuple[list[ast.ClassDef], str]:
    """The class with its ancestors in the project, and the names of all their bases."""
    family, names = [node], []
    for member in family:
        for base in member.bases:
            names.append(name := ast.unparse(base).rpartition(".")[2])
            if name in nodes and nodes[name] not in family:
                family.append(nodes[name])
    return family, " ".join(names)


def _role(name: str, bases: str, methods: frozenset[str]) -> str:
    for role, pattern in _BASES.items():
        if re.search(pattern, bases) or _METHODS[role] <= methods:
            return role
    saves = "save" in methods and methods & {"load", "resume", "restore"}
    return "manager" if saves and re.search("Checkpoint|Ckpt|Manager", name) else ""


def _is_abstract(node: ast.ClassDef) -> bool:
    return "abstractmethod" in ast.unparse(node)


def _module(file: Path, project: Path) -> tuple[Path, str]:
    folder = file.parent
    while (folder / "__init__.py").exists():
        folder = folder.parent
    if folder == file.parent and folder.is_relative_to(project / "src"):
        folder = project / "src"  # a namespace package
    return folder, ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def _parameters(init: ast.FunctionDef | None) -> dict[str, bool]:
    """A class without its own constructor is taken to have torch's."""
    if init is None:
        return {"path": True}
    given = init.args
    plain = [*given.posonlyargs, *given.args][1:]
    required = len(plain) - len(given.defaults)
    found = {each.arg: number < required for number, each in enumerate(plain)}
    found |= {e.arg: d is None for e, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)}
    return found or {"path": True}


def _imports(tree: ast.Module) -> frozenset[str]:
    names = [a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return frozenset(name.partition(".")[0] for name in names)
