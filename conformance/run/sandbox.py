"""The working folder, HOME and TMPDIR that a target gets in place of the user's."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance import scratch
from conformance.media.local.folder import Folder
from conformance.media.snapshots import Area
from conformance.run.mirror import mirror_home, mirror_project

_FLEETING = ("tmp", "home/.cache")
_LONGEST_TMPDIR = 64  # multiprocessing and torch make their sockets in it


@dataclass(frozen=True)
class Sandbox:
    path: str
    variables: dict[str, str]
    kept: frozenset[str] = frozenset()  # what the target's import left here

    @classmethod
    def make(cls, path: str, project: str, short: str) -> "Sandbox":
        """`short` is a free name with a short path."""
        os.makedirs(temporary := os.path.join(path, "tmp"))
        mirror_project(project, os.path.join(path, "work"))
        if len(os.fsencode(temporary)) > _LONGEST_TMPDIR:
            os.symlink(temporary, short)
            temporary = short
        variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary)
        variables |= {"PWD": os.path.join(path, "work"), "PYTHONDONTWRITEBYTECODE": "1"}
        return cls(path, variables | mirror_home(os.path.join(path, "home")))

    def enter(self) -> None:
        os.environ.update(self.variables)
        os.chdir(self.variables["PWD"])
        tempfile.tempdir = self.variables["TMPDIR"]  # else Python moves to /tmp when it is full
        # Not into the user's project; and under a file size limit Python writes broken .pyc files.
        sys.dont_write_bytecode = True

    def after_import(self) -> "Sandbox":
        found = (f"{part}/{name}" for part in _FLEETING for name, _ in self._folder(part).walk())
        return replace(self, kept=frozenset(found))

    def forget(self, *parts: str) -> None:
        """Take away the temporary files and caches that were made since the import."""
        for part in parts or _FLEETING:
            keep = {name.removeprefix(f"{part}/") for name in self.kept if name.startswith(part)}
            scratch.empty(self._folder(part).path, keep)

    def size(self) -> object:
        return self._folder("tmp").size()

    def _folder(self, part: str) -> Folder:
        return Folder(os.path.join(self.path, part))


def sizes_of(places: Sequence[Area | Sandbox]) -> object:
    return [place.size() for place in places]


def forget_all(sandboxes: Sequence[Sandbox], *parts: str) -> None:
    for sandbox in sandboxes:
        sandbox.forget(*parts)
