"""Import what the user names, and say plainly why if that fails."""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.adapter import Location
from conformance.errors import UsageError, require_known
from conformance.findings import describe

_INSTALL = (
    "Check the spelling, and install the package where the suite runs"
    " (under tox: DCP_DEPS=PATH_OR_REQUIREMENT)."
)
_named_folders: set[Path] = set()  # of the files that were named so far


def search_in(folder: str | Path) -> None:
    """Put a folder before PYTHONPATH, as `python -m` does, but behind Python's own modules."""
    library = sysconfig.get_path("stdlib")
    own = [entry for entry in sys.path if entry in (library, f"{library}/lib-dynload")]
    sys.path[:] = dict.fromkeys([*own, str(folder), *sys.path])


def resolve(name: str, folder: str, what: str = "", remedy: str = _INSTALL) -> Any:
    """The object that `module:attribute` or `file.py:attribute` names."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(f"{name!r} must have the form module:attribute or file.py:attribute.")

    def imported(importing: Callable[..., Any], *arguments: object) -> Any:
        try:
            return importing(*arguments)
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None
        except ImportError as error:
            raise UsageError(f"Cannot import {what or source}: {error}.\n{remedy}") from None
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if isinstance(error, SyntaxError) else f" at {frame.filename}:{frame.lineno}"
            raise UsageError(f"Cannot import {what or source}: {describe(error)}{where}") from None

    found = imported(module_of, source, folder)
    for part in attribute.split("."):
        if not imported(hasattr, found, part):  # a package may import a name at its first use
            public = [each for each in dir(found) if not each.startswith("_")]
            where = getattr(found, "__file__", None) or source
            require_known("attribute", [part], public, f"{where} has no such name.")
        found = getattr(found, part)
    return found


def module_of(source: str, folder: str) -> ModuleType:
    here = os.getcwd()
    try:
        is_file = source.endswith(".py")
        return _file(Path(folder, source).resolve()) if is_file else importlib.import_module(source)
    finally:
        os.chdir(here)  # a module may move into its own folder, which is the user's


def _file(path: Path) -> ModuleType:
    """Import a file under the name it has in its package, so that its classes can be pickled."""
    if not path.is_file():
        raise UsageError("there is no such file.")
    top, parts = path.parent, [path.stem]
    while (top / "__init__.py").exists():
        top, parts = top.parent, [top.name, *parts]
    name = ".".join(parts).removesuffix(".__init__")
    for module in list(sys.modules.values()):
        if _is_from(module, path):
            return module
    _require_own_neighbours(top, path)
    search_in(top)
    if len(parts) > 1:
        if not _is_from(
            package := importlib.import_module(parts[0]), top / parts[0] / "__init__.py"
        ):
            raise _clash(package)
        if not _is_from(module := importlib.import_module(name), path):
            raise _clash(module)
        return module
    name = name.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "-target"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_from(module: object, path: Path) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path


def _require_own_neighbours(top: Path, path: Path) -> None:
    """Refuse a file that would import the helpers of another version that lies beside it."""
    for other in _named_folders - {top}:
        for twin in (*top.glob("*.py"), *top.glob("*/__init__.py")):
            name = twin.relative_to(top).parts[0].removesuffix(".py")
            if twin != path and _is_from(sys.modules.get(name), other / twin.relative_to(top)):
                raise _clash(sys.modules[name])
    _named_folders.add(top)


def _clash(module: ModuleType) -> UsageError:
    return UsageError(
        f"it needs its own {module.__name__!r}, but that name is taken by"
        f" {getattr(module, '__file__', None) or 'another module'}. Install the copy that you want"
        " to check, or give its package another name."
    )


@dataclass(eq=False)
class Factory:
    """Calls `build` with a location's text: as `path=` if it has that parameter, else first."""

    build: Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        path = signature.parameters.get("path") if (signature := _signature(self.build)) else None
        self.by_name = path is not None and path.kind is not path.POSITIONAL_ONLY

    def __call__(self, at: Location, build: Callable[..., Any] | None = None) -> Any:
        if self.by_name:
            return (build or self.build)(path=at.uri, **self.arguments)
        return (build or self.build)(at.uri, **self.arguments)


def _signature(build: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(build)
    except ValueError:  # an extension type may have none
        return None


def factory(role: str, name: str, arguments: Mapping[str, Any], folder: str) -> Factory:
    build = resolve(name, folder)
    if not callable(build):
        raise UsageError(f"--{role} {name} is a {type(build).__name__}; name a class or function.")
    if signature := _signature(build):
        try:
            Factory(build, arguments)(Location(""), signature.bind)
        except TypeError as error:
            problem = "`path` is the suite's to choose" if "path" in arguments else error
            raise UsageError(
                f"--{role} {name} cannot be built from a location and {list(arguments)}: {problem}."
                f"\nIts parameters are: {', '.join(signature.parameters) or 'none'}. Pass them with"
                f" --{role}-arg NAME=VALUE, or name a function of the location."
            ) from None
    return Factory(build, arguments)
