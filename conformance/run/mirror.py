"""Stand-ins for the user's project and home folder, in which a backend can do no harm.

They are copies as far as that is cheap: settings first, and then level by level. What is left over
is linked, so that every relative path still leads to its file.
"""

import heapq
import itertools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from conformance import scratch

_MOST_ENTRIES = 600
_LARGEST_FOLDER = 100
_LARGEST_FILE = 256 << 10
_MOST_BYTES = 4 << 20
_ONLY_HOLD_SETTINGS = (".config", ".local", "share", "state")
_XDG_FOLDERS = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")


def mirror_project(project: str, copy: str) -> None:
    """Without files that a spawned interpreter would import in place of Python's own."""

    def shadows(path: str) -> bool:
        module = path.removesuffix(".py").removesuffix("/__init__")
        return path.endswith(".py") and module in sys.stdlib_module_names

    _mirror(project, copy, shadows, _rank)


def mirror_home(copy: str) -> dict[str, str]:
    """Without caches and AWS keys. Returns the variables that make it the home folder."""
    home = os.path.expanduser("~")

    def is_left_out(path: str) -> bool:
        *_, parent, name = f"/{path}".split("/")
        return name == ".aws" or "cache" in parent.lower()

    _mirror(home, copy, is_left_out, lambda path: _rank(path) + (path[0] != "."))
    Path(copy, ".cache").mkdir(exist_ok=True)
    moved = {
        name: str(copy / Path(os.environ[name]).relative_to(home))
        for name in _XDG_FOLDERS
        if Path(os.environ.get(name, "")).is_relative_to(home)
    }
    return moved | {"HOME": copy, "XDG_CACHE_HOME": os.path.join(copy, ".cache")}


def _rank(path: str) -> int:
    return sum(part not in _ONLY_HOLD_SETTINGS for part in path.split("/"))


def _mirror(
    source: str, copy: str, is_left_out: Callable[[str], bool], rank: Callable[[str], int]
) -> None:
    """Paths are texts here, since pathlib would take longer than the copying."""
    entries, room = _MOST_ENTRIES, _MOST_BYTES
    waiting = [(0, "")]
    while waiting:
        folder = heapq.heappop(waiting)[1]
        most = max(0, min(entries, _LARGEST_FOLDER)) if folder else sys.maxsize - 1
        inside = (path for path in _paths(source, folder) if not is_left_out(path))
        paths = sorted(itertools.islice(inside, most + 1))
        if len(paths) > most or os.path.basename(folder) in (".ssh", ".gnupg", ".git"):
            os.symlink(f"{source}/{folder}", f"{copy}/{folder}")
            continue
        os.mkdir(f"{copy}/{folder}")
        entries -= len(paths) if folder else 0
        for path in paths:
            if os.path.isdir(real := f"{source}/{path}"):
                heapq.heappush(waiting, (rank(path), path))
            elif small := _read(real, min(room, _LARGEST_FILE)):
                with open(f"{copy}/{path}", "xb") as file:
                    os.fchmod(file.fileno(), small[0])
                    room -= file.write(small[1])
            elif os.path.lexists(real):  # an editor or a running job may have removed it
                os.symlink(real, f"{copy}/{path}")


def _paths(source: str, folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(f"{source}/{folder}") as entries:
        names = (each.name for each in entries if not each.name.startswith(scratch.PREFIX))
        yield from (f"{folder}/{name}" if folder else name for name in names)


def _read(path: str, largest: int) -> tuple[int, bytes] | None:
    """The mode and the content of a plain file that is small, and can be read."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size <= largest:
            with open(path, "rb", buffering=0) as file:
                return status.st_mode, file.read()
    return None
