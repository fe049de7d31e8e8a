"""What every medium offers. The backend and the manager reach their files only through this."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Listing:
    """The names directly in a folder.

    `links` maps each symbolic link among them to the name in this folder that it leads to or
    into, or to "" if it leads elsewhere.
    """

    folders: Collection[str] = ()
    files: Collection[str] = ()
    links: Mapping[str, str] = field(default_factory=dict)


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> int: ...


class Source(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


class Store(Protocol):
    """Named files in one folder. FileNotFoundError means provably absent, and nothing else."""

    def create(self, name: str) -> AbstractContextManager[Sink]:
        """Write a new file. It is durable after a clean exit, and discarded after an error."""

    def publish(self, name: str, data: bytes) -> None:
        """Replace a file atomically and durably."""

    def read(self, name: str) -> bytes: ...

    def read_range(self, name: str, offset: int, length: int) -> AbstractContextManager[Source]: ...

    def listing(self) -> Listing:
        """Empty if there is no folder."""

    def sizes(self) -> dict[str, int]:
        """The length of each file directly in the folder."""

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of the files that exist."""

    def delete_all(self, first: Collection[str]) -> None:
        """Delete the folder. The files named in `first` go before any other."""

    def touch(self, name: str) -> None:
        self.publish(name, b"")

    def names(self) -> list[str]:
        return list(self.listing().files)
