"""One save at a time in a folder, with no lock that a dead job could leave behind.

A save announces itself with a file `.saving-TOKEN`, and then looks for others. On a disk that file
is locked, so the kernel tells a live rival, which wins, from a dead one. Elsewhere nobody can tell.
There the newcomer deletes the rival's claim, and the rival, if it lives, fails when it sees that.
"""

import errno
import fcntl
import logging
import os
import re
import uuid
import weakref
from contextlib import suppress

from reference_impl.manager.failures import describe
from reference_impl.manager.steps import StepFolder, View
from reference_impl.stores import LocalStorage
from reference_impl.stores.local import make_folder

logger = logging.getLogger(__name__)

_CLAIM = re.compile(r"\.saving-[0-9a-f]{32}")
_claims: "weakref.WeakSet[Claim]" = weakref.WeakSet()


class Claim:
    def __init__(self, folder: StepFolder) -> None:
        self._folder = folder
        self._name = f".saving-{uuid.uuid4().hex}"
        self._on_disk = isinstance(folder.storage, LocalStorage)
        self._descriptor: int | None = None
        self._is_listed = False
        self.contested = False  # whether another job may be writing, for all that this one knows
        _claims.add(self)

    def take(self) -> View:
        folder = self._folder
        if self._on_disk:
            make_folder(folder.root)
            self._descriptor = os.open(folder.at(self._name), os.O_RDWR | os.O_CREAT, 0o666)
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            folder.storage.touch(folder.at(self._name))
        view = folder.view()
        self._is_listed = self._name in view.listing.files
        rivals = {name: self._is_alive(name) for name in self._rivals(view)}
        if any(rivals.values()):
            raise BlockingIOError(errno.EAGAIN, f"another job is saving to {folder.root}")
        self.contested = None in rivals.values()
        for name in rivals:
            folder.storage.delete_file(folder.at(name))
        # A rival may have committed since the listing. From here on it cannot succeed.
        return folder.view() if rivals else view

    def check(self) -> View:
        view = self._folder.view()
        if self._is_listed and self._name not in view.listing.files:
            raise BlockingIOError(errno.EAGAIN, f"another job has taken over {self._folder.root}")
        self.contested |= bool(self._rivals(view))
        return view

    def release(self) -> None:
        try:
            if self._on_disk:
                with suppress(FileNotFoundError):
                    os.unlink(self._folder.at(self._name))
            else:
                self._folder.storage.delete_file(self._folder.at(self._name))
        except Exception as error:
            logger.warning("Could not delete %s: %s", self._name, describe(error))
        finally:
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _rivals(self, view: View) -> list[str]:
        return [n for n in view.listing.files if _CLAIM.fullmatch(n) and n != self._name]

    def _is_alive(self, name: str) -> bool | None:
        if not self._on_disk:
            return None
        try:
            with open(self._folder.at(name), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            return False if isinstance(error, FileNotFoundError) else None
        return False


def _close_all() -> None:
    for claim in _claims:
        claim.close()


# A data loader's worker, forked during a save, must not keep a killed job's lock alive.
os.register_at_fork(after_in_child=_close_all)
