"""Loading in two phases: read everything, then hand over to the live objects.

The first phase changes nothing live, so a damaged step leaves no trace. It reads into scratch
memory; in place, it only verifies the live tensors' bytes, which the second phase reads again.
"""

import copy
import logging
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed import tensor as sharding
from torch.distributed.tensor import DTensor, Replicate, Shard

from reference_impl import compat
from reference_impl.manager import optimizers, trees, values
from reference_impl.manager.config import matches
from reference_impl.manager.engine import Entry
from reference_impl.manager.failures import ResumeError
from reference_impl.manager.fitting import Fitting
from reference_impl.manager.parts import address, identity
from reference_impl.manager.trees import Node, dotted

logger = logging.getLogger(__name__)


class Restore:
    """`casts` lets every live tensor keep its dtype, as befits initial weights."""

    def __init__(self, fitting: Fitting, *, casts: bool, in_place: bool) -> None:
        self._fitting, self._config, self._casts = fitting, fitting.config, casts
        self._tensors: dict[Node, torch.Tensor] = {}
        self._tied: dict[Any, list[Node]] = {}
        self._cast: list[str] = []
        self._filled: set[int] = set()
        self._moments: list[tuple[optimizers.Naming, dict[Any, Any]]] = []
        self.changed: dict[str, Entry] = {}  # tensors that get another dtype or shape
        self.targets: dict[str, torch.Tensor | None] = {}
        for _, node in trees.nodes(fitting.tree):
            for leaf in (node.children or {}).values():
                if entry := fitting.entries.get(leaf):
                    target = self._target(leaf, entry, node.is_module)
                    self.targets[entry.source or entry.name] = target
                    if target is not None:
                        self._tensors[leaf] = target
        self.live: dict[str, torch.Tensor] = {}  # the targets that are live memory
        for leaf, *others in self._tied.values() if in_place else ():
            if not others:  # scratch memory that is never touched costs nothing
                source = fitting.entries[leaf].source or ""
                live = compat.map_local(leaf.value, lambda part: part)
                self._tensors[leaf] = self.targets[source] = self.live[source] = live

    def check(self, loaded: Mapping[str, Any]) -> None:
        """The last chance to refuse before anything live has changed."""
        states = {node: key for key, node in (self._fitting.tree.children or {}).items()}
        for leaf, entry in self._fitting.entries.items():
            is_tensor = isinstance(leaf.value, torch.Tensor) and leaf in self._tensors
            is_fixed = values.is_generator(leaf.value) or (leaf in states and leaf.owner is None)
            value = loaded.get(entry.source or "")
            is_dict = isinstance(leaf.value, Mapping) and isinstance(value, Mapping)
            if is_fixed and not (is_tensor or is_dict or values.fits_in_place(leaf.value, value)):
                raise ResumeError(
                    f"{self._what(entry)} cannot be put into the live {type(leaf.value).__name__}"
                )
        for tied in self._tied.values():
            if len(tied) > 1 and len({values.fingerprint(self._tensors[n]) for n in tied}) > 1:
                names = [self._fitting.entries[leaf].name for leaf in tied]
                raise ResumeError(
                    f"{names} are one live tensor, and differ in {self._fitting.where}"
                )

    def apply(self, loaded: Mapping[str, Any]) -> None:
        if self._cast and not self._casts:
            logger.warning("%d tensors were cast, such as %s", len(self._cast), self._cast[0])
        for node in (self._fitting.tree.children or {}).values():
            self._rebuild(node, loaded, owned=False)
        for naming, moments in self._moments:
            optimizers.keep_dtypes(naming, moments)

    def confirm(self, after: Node) -> None:
        """An object that copies into its own tensors may have undone a change of dtype."""
        for path, leaf in trees.leaves(after):
            entry = self.changed.get(dotted(path))
            if entry and isinstance(leaf.value, torch.Tensor):
                if tuple(leaf.value.shape) != entry.shape:
                    raise ResumeError(f"{self._what(entry)} did not take its shape {entry.shape}")
                if not self._cast:
                    self._require_cast(entry, leaf.value.dtype)

    def _target(self, leaf: Node, entry: Entry, in_module: bool) -> torch.Tensor | None:
        live, what = leaf.value, self._what(entry)
        if not isinstance(live, torch.Tensor):
            return None if entry.shape is None else self._new_tensor(entry)
        if live.is_meta:
            raise ResumeError(f"{what} would be loaded into a meta tensor. Call to_empty() first.")
        is_weight = live.requires_grad or address(live) in self._fitting.parts.weights
        if entry.shape != tuple(live.shape):
            found = "is not a tensor" if entry.shape is None else f"has shape {entry.shape}"
            problem = f"{what} {found}, but the live tensor has shape {tuple(live.shape)}"
            if is_weight or isinstance(live, DTensor) or (in_module and entry.shape is None):
                raise ResumeError(problem)
            if not matches(entry.name, self._config.allow_resize):
                raise ResumeError(f"{problem}. If its length may change, use allow_resize.")
            self.changed[entry.name] = entry
            return None if entry.shape is None else torch.empty(entry.shape, dtype=entry.dtype)
        if entry.dtype != live.dtype:
            is_moment = entry.name in self._fitting.matched.moments
            may_cast = self._casts or matches(entry.name, self._config.allow_cast)
            is_fixed = is_weight or in_module or (isinstance(live, DTensor) and not is_moment)
            if not (may_cast or is_fixed):
                self.changed[entry.name] = entry
                return _scratch(live, entry.dtype)
            self._require_cast(entry, live.dtype)
            self._cast.append(f"{entry.name} from {entry.dtype} to {live.dtype}")
        self._tied.setdefault(identity(live) or id(leaf), []).append(leaf)
        return _scratch(live, live.dtype)

    def _new_tensor(self, entry: Entry) -> torch.Tensor:
        """For a leaf that is not live yet. It is sharded as it was, or as its parameter is."""
        assert entry.shape is not None
        like = self._fitting.matched.moments.get(entry.name)
        if like is not None and tuple(like.shape) == entry.shape and entry.shape:
            return compat.map_local(like, lambda part: torch.empty_like(part, dtype=entry.dtype))
        if entry.placements is not None:
            live = (leaf.value for _, leaf in trees.leaves(self._fitting.tree))
            for tensor in live if like is None else [like]:
                if isinstance(tensor, DTensor) and tensor.device_mesh.ndim == len(entry.placements):
                    mesh = tensor.device_mesh
                    placements = [Replicate() if d is None else Shard(d) for d in entry.placements]
                    return sharding.empty(
                        entry.shape, dtype=entry.dtype, device_mesh=mesh, placements=placements
                    )
        return torch.empty(entry.shape, dtype=entry.dtype)

    def _require_cast(self, entry: Entry, dtype: torch.dtype) -> None:
        assert entry.dtype is not None
        allowed = self._casts or matches(entry.name, self._config.allow_cast)
        if not allowed and not _holds_exactly(dtype, entry.dtype):
            raise ResumeError(
                f"{self._what(entry)} is {entry.dtype}, and would lose precision in the live"
                f" {dtype}. To accept that, use allow_cast."
            )

    def _rebuild(self, node: Node, loaded: Mapping[str, Any], *, owned: bool) -> Any:
        owned = owned or node.owner is not None
        entry = self._fitting.entries.get(node)
        if node.children is not None:
            optimizers.put_numbers_back(node)
            items = {k: self._rebuild(n, loaded, owned=owned) for k, n in node.children.items()}
            value = _refill(node.value, items, owned)
        elif entry is None:
            value = node.value
        elif node in self._tensors:
            value = _hand_over(node.value, self._tensors[node], owned)
        else:
            value = loaded[entry.source or entry.name]
            if isinstance(node.value, Mapping) and isinstance(value, Mapping):
                value = _refill(node.value, dict(value), owned)
            else:
                value = values.put_back(node.value, value, None if owned else self._filled)
        if node.naming is not None and not self._cast:
            self._moments.append((node.naming, dict(value["state"])))
        if node.owner is None:
            return value
        self._resize_buffers(node, value)
        node.owner.load_state_dict(value)
        return node.owner

    def _resize_buffers(self, node: Node, state: Any) -> None:
        if not isinstance(node.owner, torch.nn.Module):
            return
        buffers = dict(node.owner.named_buffers(remove_duplicate=False))
        for key, leaf in (node.children or {}).items():
            if key in buffers and leaf in self._tensors and state[key].shape != buffers[key].shape:
                buffers[key].data = torch.empty_like(state[key])

    def _what(self, entry: Entry) -> str:
        return f"{entry.name!r} in {self._fitting.where}"


def _scratch(live: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return compat.map_local(live, lambda part: torch.empty_like(part, dtype=dtype, device="cpu"))


def _holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if wide.is_floating_point and narrow.is_floating_point:
        return wide == narrow or wide.itemsize > max(narrow.itemsize, 2)
    integers = not any(kind.is_floating_point or kind.is_complex for kind in (wide, narrow))
    return wide == narrow or (integers and wide.is_signed and wide.itemsize > narrow.itemsize)


def _hand_over(live: Any, loaded: torch.Tensor, owned: bool) -> torch.Tensor:
    if not isinstance(live, torch.Tensor):
        return loaded
    is_alike = (live.shape, live.dtype) == (loaded.shape, loaded.dtype)
    # Also with another dtype, for the sake of other tensors that share the live memory.
    if live.shape == loaded.shape and identity(live) != (identity(loaded) or ()):
        compat.local_part(live).copy_(compat.local_part(loaded))
    if is_alike:
        return live
    device = compat.local_part(live).device
    moved = compat.map_local(loaded, lambda part: part.to(device))
    if owned or isinstance(live, DTensor):
        return moved
    live.data = moved
    return live


def _refill(container: Any, items: dict[Any, Any], owned: bool) -> Any:
    # A copy for load_state_dict(), which may clear the very container that state_dict() gave.
    if isinstance(container, list | tuple):
        listed = [items.get(index, {}) for index in range(max(items, default=-1) + 1)]
        if isinstance(container, tuple):
            return getattr(container, "_make", tuple)(listed)
        filled = [] if owned else container
        filled[:] = listed
        return filled
    if not isinstance(container, MutableMapping):
        return items
    mapping = copy.copy(container) if owned else container
    if [(type(key), key) for key in mapping] != [(type(key), key) for key in items]:
        mapping.clear()
    for key, value in items.items():
        mapping[key] = value
    return mapping
