"""What the policy needs from a way of saving and loading."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from reference_impl.manager.ranks import Ranks
from reference_impl.manager.trees import KeyPath, dotted

# It returns a doubt, if there is one, that every item was stored.
Write = Callable[[str, dict[str, Any], Ranks], str | None]
Targets = Mapping[str, torch.Tensor | None]


@dataclass(frozen=True)
class Entry:
    """One stored leaf, or the shell of a container. Only a tensor has a shape and a dtype."""

    path: KeyPath
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    source: str | None = None  # the name that the engine has it under
    shell: Any = None  # an empty container of the right type
    placements: tuple[int | None, ...] | None = None  # a DTensor's sharded dimension on each axis

    @property
    def name(self) -> str:
        return dotted(self.path) + ("" if self.shell is None else ".")


class Read(Protocol):
    def __call__(self, targets: Targets, only_verify: Collection[str] = ()) -> dict[str, Any]:
        """Collective. It fills the tensors, and returns the values of the targets that are None.

        The tensors that `only_verify` names stay as they are, but damage to them raises.
        """


@dataclass(frozen=True)
class Opened:
    entries: Mapping[str, Entry]  # by dotted name
    read: Read
    is_on_disk: bool  # so that a second read comes from the page cache, and hardly fails


class Engine(Protocol):
    @property
    def write(self) -> Write:
        """Collective, and commits last. In process mode it is pickled."""

    @property
    def overwrites_atomically(self) -> bool: ...

    def probe(self, location: str) -> bool:
        """Read the committed metadata, or raise. False if it describes nothing."""

    def open(self, location: str, keys: Collection[str], ranks: Ranks) -> Opened:
        """Collective. A state that is not among `keys` may be given as a single entry."""

    def is_data(self, name: str) -> bool:
        """Whether a save may leave a file of this name before it commits."""

    def confirm(self, location: str, doubt: str | None, ranks: Ranks) -> None:
        """Collective. Raise CorruptCheckpointError unless what `write` stored is whole."""

    def damage(self, location: str, error: Exception) -> str | None:
        """After a failed load: what is provably wrong with the stored bytes, if anything."""

    def tidy(self, location: str) -> None:
        """Delete what an interrupted atomic overwrite has left beside the checkpoint."""
