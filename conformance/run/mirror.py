"""Stand-ins for the user's project and home folder, in which a backend can do no harm.

They are copies as far as that is cheap: settings first, and then level by level. What is left over
is linked, so that every relative path still leads to its file.
"""

import heapq
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from conformance import scratch

_MOST_ENTRIES = 600
_LARGEST_FOLDER = 100
_LARGEST_FILE = 256 << 10
_MOST_BYTES = 4 << 20
_ONLY_HOLD_SETTINGS = (".config", ".local", "share", "state")
_XDG_FOLDERS = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")


def mirror_project(project: str, copy: str) -> None:
    """Without files that a spawned interpreter would import in place of Python's own."""

    def shadows(path: PurePath) -> bool:
        module = str(path).removesuffix(".py").removesuffix("/__init__")
        return path.suffix == ".py" and module in sys.stdlib_module_names

    _mirror(Path(project), Path(copy), shadows, _rank)


def mirror_home(copy: str) -> dict[str, str]:
    """Without caches and AWS keys. Returns the variables that make it the home folder."""
    home = Path(os.path.expanduser("~"))

    def is_left_out(path: PurePath) -> bool:
        return path.name == ".aws" or "cache" in path.parent.name.lower()

    _mirror(home, Path(copy), is_left_out, lambda path: _rank(path) + (str(path)[0] != "."))
    Path(copy, ".cache").mkdir(exist_ok=True)
    moved = {
        name: str(copy / Path(os.environ[name]).relative_to(home))
        for name in _XDG_FOLDERS
        if Path(os.environ.get(name, "")).is_relative_to(home)
    }
    return moved | {"HOME": copy, "XDG_CACHE_HOME": os.path.join(copy, ".cache")}


def _rank(path: PurePath) -> int:
    return sum(part not in _ONLY_HOLD_SETTINGS for part in path.parts)


def _mirror(
    source: Path,
    copy: Path,
    is_left_out: Callable[[PurePath], bool],
    rank: Callable[[PurePath], int],
) -> None:
    entries, room = _MOST_ENTRIES, _MOST_BYTES
    waiting = [(0, PurePath())]
    while waiting:
        folder = heapq.heappop(waiting)[1]
        most = max(0, min(entries, _LARGEST_FOLDER)) if folder.parts else sys.maxsize - 1
        inside = (name for name in _names(source / folder) if not is_left_out(folder / name))
        names = sorted(itertools.islice(inside, most + 1))
        if len(names) > most or folder.name in (".ssh", ".gnupg", ".git"):
            (copy / folder).symlink_to(source / folder)
            continue
        (copy / folder).mkdir(exist_ok=True)
        entries -= len(names) if folder.parts else 0
        for path in (folder / name for name in names):
            if os.path.isdir(source / path):
                heapq.heappush(waiting, (rank(path), path))
            elif (size := _size(source / path)) <= min(room, _LARGEST_FILE):
                with suppress(FileNotFoundError):  # an editor or a running job has removed it
                    shutil.copy(source / path, copy / path)
                room -= size
            else:
                (copy / path).symlink_to(source / path)


def _names(folder: Path) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (each.name for each in entries if not each.name.startswith(scratch.PREFIX))


def _size(file: Path) -> int:
    """Too large to copy, unless it is a plain file that can be read."""
    with suppress(FileNotFoundError):
        if os.path.isfile(file) and os.access(file, os.R_OK):
            return os.path.getsize(file)
    return sys.maxsize
