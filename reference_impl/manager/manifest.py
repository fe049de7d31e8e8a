"""What DCP does not record: which rank had which value, and the exact shape of each state.

Where ranks have different values under one name, the lowest rank's keeps that name, and the others
go to `_per_rank.RANK.NAME`. The record of it is `_manifest`, a pickle in a tensor of bytes. Neither
exists unless it is needed, so an ordinary checkpoint is an ordinary DCP checkpoint.
"""

import pickle
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reference_impl.manager import trees, values
from reference_impl.manager.engine import Entry, Write
from reference_impl.manager.failures import ResumeError
from reference_impl.manager.ranks import Ranks
from reference_impl.manager.snapshot import Snapshot
from reference_impl.manager.trees import Index, KeyPath, dotted

MANIFEST, PER_RANK = RESERVED = ("_manifest", "_per_rank")
_VERSION = 1
_Variants = dict[str, list[list[int]]]  # for each name, the ranks that hold each of its values


def write(engine_write: Write, snapshot: Snapshot, ranks: Ranks, location: str) -> str | None:
    """Collective."""
    variants = find_variants(snapshot, ranks)
    own: dict[str, dict[str, Any]] = {}

    def place(path: KeyPath, value: Any) -> Any:
        name = dotted(path)
        first = next((v[0] for v in variants.get(name, [])[1:] if ranks.rank in v), None)
        if first is None:
            return value
        if name not in snapshot.broadcast:
            own.setdefault(str(first), {})[name] = value
        return {}  # DCP stores nothing for it, and a list keeps its other positions

    state = trees.rebuilt(snapshot.state, place)
    if own:
        state[PER_RANK] = own
    outlines = ranks.distinct(ranks.each(lambda: _outlines(snapshot)))
    shares = ranks.gather(lambda: (snapshot.is_plain, snapshot.statistics & variants.keys()))
    variants = {name: found for name, found in variants.items() if name not in snapshot.broadcast}
    is_uniform = all(
        len(who) == ranks.size for state in outlines.values() for who in state.values()
    )
    if ranks.rank == 0 and (variants or not is_uniform or not all(plain for plain, _ in shares)):
        manifest = {
            "version": _VERSION,
            "size": ranks.size,
            "outlines": outlines,
            "variants": variants,
            "statistics": set().union(*(names for _, names in shares)),
        }
        state[MANIFEST] = torch.frombuffer(bytearray(pickle.dumps(manifest)), dtype=torch.uint8)
    return engine_write(location, state, ranks)


def find_variants(snapshot: Snapshot, ranks: Ranks) -> _Variants:
    """Collective. Only names with several values are in the result."""
    if ranks.size == 1:
        return {}

    def describe(value: Any) -> tuple[bytes, list[int]]:
        if not isinstance(value, DTensor):
            return values.fingerprint(value), []
        mesh = value.device_mesh.mesh.flatten().tolist()
        return (b"", []) if len(mesh) == ranks.size else (values.fingerprint(value), mesh)

    def describe_state(key: str) -> bytes:
        found = trees.leaves(trees.expand(snapshot.state[key]), (key,))
        return values.stable_pickle({dotted(path): describe(leaf.value) for path, leaf in found})

    states = ranks.distinct(
        ranks.each(lambda: {key: describe_state(key) for key in snapshot.state})
    )
    holders: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for forms in states.values():
        loaded = [(pickle.loads(data), who) for data, who in forms.items() if len(forms) > 1]
        prints = {rank: by_name for by_name, who in loaded for rank in who}
        for by_name, who in loaded:
            for name, (own, mesh) in by_name.items():
                # DTensors on different meshes are one value if all of their shards agree.
                shards = tuple(prints.get(member, {}).get(name, (None,))[0] for member in mesh)
                holders[name][shards or own] += who
    return {
        n: sorted(map(sorted, found.values())) for n, found in holders.items() if len(found) > 1
    }


def _outlines(snapshot: Snapshot) -> dict[str, bytes]:
    """One pickle a state, so that loading the model needs no class that another state uses."""
    by_state = defaultdict(list)
    for entry in snapshot.outline:
        path = [[int(key)] if isinstance(key, Index) else key for key in entry.path]
        by_state[entry.path[0]].append((path, entry.shell, entry.placements))
    return {key: values.stable_pickle(outline) for key, outline in by_state.items()}


@dataclass
class Contents:
    """What a checkpoint has for one rank. Each dict is by entry name."""

    entries: dict[str, Entry] = field(default_factory=dict)  # in the order of the save
    saved_size: int | None = None  # the world size, where it is known
    own: set[str] = field(default_factory=set)  # the states that are this very rank's
    others: dict[str, Entry] = field(default_factory=dict)  # of those states, on other ranks only
    # These describe the other states, as on another world size.
    differing: dict[str, list[str]] = field(default_factory=dict)  # the source of each value
    partial: dict[str, set[int]] = field(default_factory=dict)  # who had it, if not all ranks did


def contents(
    stored: Mapping[str, Entry], data: torch.Tensor | None, keys: Collection[str], ranks: Ranks
) -> Contents:
    if data is None:
        return Contents({name: replace(entry, source=name) for name, entry in stored.items()})
    manifest = pickle.loads(values.raw_bytes(data))
    if manifest["version"] > _VERSION:
        raise ResumeError("the checkpoint was saved by a later release of reference_impl")
    found, variants = Contents(saved_size=manifest["size"]), manifest["variants"]
    for key in filter(keys.__contains__, manifest["outlines"]):
        outlines = [(who, _decode(data)) for data, who in manifest["outlines"][key].items()]
        own = [entries for who, entries in outlines if ranks.rank in who]
        is_own = bool(own) and manifest["size"] == ranks.size
        everything: dict[str, Entry] = {}
        holders = defaultdict(set)
        for who, entries in outlines:
            for entry in entries:
                everything.setdefault(entry.name, entry)
                for name in entry.name, *map(dotted, prefixes(entry.path)):
                    holders[name].update(who)
        for entry in own[0] if is_own else everything.values():
            name, groups = entry.name, variants.get(entry.name, [])
            sources = [name, *(f"{PER_RANK}.{group[0]}.{name}" for group in groups[1:])]
            at = next((at for at, group in enumerate(groups) if is_own and ranks.rank in group), 0)
            found.entries[name] = _filled(entry, stored, sources[at])
            if groups and not is_own and name not in manifest["statistics"]:
                found.differing[name] = sources
        if is_own:
            found.own.add(key)
            for name in everything.keys() - found.entries.keys() - variants.keys():
                found.others[name] = _filled(everything[name], stored, name)
        else:
            found.partial |= {n: who for n, who in holders.items() if len(who) < manifest["size"]}
    for key in manifest["outlines"].keys() - set(keys):
        if len(had := set().union(*manifest["outlines"][key].values())) < manifest["size"]:
            found.partial[key] = had
    for name, entry in stored.items():  # a bare model's keys may be among these
        if entry.path[0] not in (*keys, *RESERVED):
            found.entries[name] = replace(entry, source=name)
    return found


def base_name(source: str) -> str:
    """The name that a stored value had in its rank's states."""
    return source.split(".", 2)[2] if source.startswith(f"{PER_RANK}.") else source


def prefixes(path: KeyPath) -> list[KeyPath]:
    """The longest first, and the path itself among them."""
    return [path[:length] for length in range(len(path), 0, -1)]


def _decode(data: bytes) -> list[Entry]:
    return [
        Entry(
            tuple(Index(key[0]) if isinstance(key, list) else key for key in path),
            shell=shell,
            placements=placements,
        )
        for path, shell, placements in pickle.loads(data)
    ]


def _filled(entry: Entry, stored: Mapping[str, Entry], source: str) -> Entry:
    if entry.shell is not None:
        return entry
    if source not in stored:
        raise ResumeError(f"the checkpoint lacks {source!r}, which its manifest names")
    return replace(entry, shape=stored[source].shape, dtype=stored[source].dtype, source=source)
