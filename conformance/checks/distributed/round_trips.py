"""What several ranks have saved loads again, on them and on others."""

import torch
import torch.distributed as dist

from conformance import compat, profiles
from conformance.checks import conditions
from conformance.checks.registry import check, on_ranks
from conformance.drivers.backend import BackendDriver
from conformance.findings import NotRun, after, require
from conformance.results import Basis, Cost
from conformance.states.generations import State, generation
from conformance.states.shards import mesh, shard, sharded
from conformance.states.tensors import noise, values

_MOST_PEERS = 64  # in a larger world, each rank loads from an even sample of the others
_BY_CHUNK = "Items are stored by key alone. Shards of one key differ in `index.offset`."


def own(rank: int, number: int = 1) -> State:
    """Tensors that only this rank has."""
    return {f"rank{rank}": generation(100 * number + rank, items=2)}


@check(
    "distributed.visible-at-once",
    likely="Data stays in a cache or on the disk of the host that wrote it, or only global rank 0"
    " commits. Go by `is_coordinator`.",
    available=compat.HAS_NO_DIST,
    only_if=conditions.has_option("no_dist", "save", "load"),
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def visible_at_once(backend: BackendDriver) -> None:
    """What one rank has saved on its own, every other rank can load at once."""
    rank, world, folder = dist.get_rank(), dist.get_world_size(), backend.folder()
    backend.save(own(rank), folder / f"from-{rank}", no_dist=True)
    dist.barrier()
    for distance in range(1, world, 1 + world // _MOST_PEERS):
        other = (rank + distance) % world
        with after(f"Rank {other}'s save had returned, and rank {rank} loaded it."):
            backend.must_load(own(other), folder / f"from-{other}", no_dist=True)


@check(
    "distributed.shards",
    basis=Basis.RELIED_ON,
    likely=_BY_CHUNK,
    reading=True,
    extends=["distributed.per-rank-state"],
)
@on_ranks(2, 3)
def shards(backend: BackendDriver) -> None:
    """Each rank gets its DTensor shards back, when they are uneven or empty too."""
    over, world = mesh(), dist.get_world_size()
    backend.round_trip(
        {
            "even": shard(values((2 * world, 3), 0), over, 0),
            "uneven": shard(noise(torch.bfloat16, (2 * world + 1, 3), 1), over, 0),
            "columns": shard(values((3, 4 * world - 1), 2), over, 1),
        }
    )
    with after("With fewer rows than ranks:"):
        backend.round_trip({"few": shard(values((1, 5), 3), over, 0), "w": values((2,), 4)})


@check(
    "distributed.mesh",
    basis=Basis.RELIED_ON,
    likely="Chunks are told apart by their first offset only, or their number is assumed.",
    reading=True,
    requires=["distributed.shards"],
    extends=["distributed.per-rank-state"],
)
@on_ranks(4)
def two_dimensional_mesh(backend: BackendDriver) -> None:
    """DTensors on a 2-D mesh load, cut along both dimensions or replicated along one."""
    if dist.get_world_size() % 2:
        raise NotRun("A 2-D mesh needs an even number of ranks.")
    over = mesh(2, dist.get_world_size() // 2)
    full = {key: values((5, 7), seed) for seed, key in enumerate("abc")}
    cuts = {"a": (0, 1), "b": (None, 0), "c": (1, None)}
    at = backend.round_trip({key: shard(full[key], over, *cuts[key]) for key in full})
    with after("Loaded whole:"):
        backend.must_load(full, at)


@check(
    "distributed.replicated",
    basis=Basis.RELIED_ON,
    likely="A rank reads only what it wrote itself. Each replicated item is written by just one.",
    reading=True,
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def replicated(backend: BackendDriver) -> None:
    """State that all ranks hold loads on every rank, whichever of them wrote it."""
    backend.round_trip({**generation(1), "replica": shard(values((3,), 0), mesh(), None)})
    with backend.unless_unsupported(), after("With plain values:"):
        backend.round_trip({**generation(2), "step": 7, "name": "run"})


@check(
    "distributed.per-rank-state",
    likely="Ranks write to one name, `finish` uses only the coordinator's results, or a rank reads"
    " only what it wrote itself.",
    reading=True,
)
@on_ranks(3)
def per_rank_state(backend: BackendDriver) -> None:
    """State under keys of one rank comes back to that rank, and to any other that asks."""
    rank, world = dist.get_rank(), dist.get_world_size()
    at = backend.round_trip(own(rank))
    with after("Loading the other ranks' keys:"):
        backend.must_load({k: v for other in range(world) for k, v in own(other).items()}, at)
    with backend.unless_unsupported(), after("With plain values:"):
        backend.round_trip({**own(rank), f"cursor{rank}": 1000 + rank})


@check(
    "distributed.idle-rank",
    basis=Basis.RELIED_ON,
    likely="Every rank is expected to write a file, or only a rank with items makes the folder.",
    reading=True,
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def idle_rank(backend: BackendDriver) -> None:
    """A rank may have nothing to write or to read, be it the coordinator or not."""
    for idle in (0, dist.get_world_size() - 1):
        with after(f"Rank {idle} has no items."):
            backend.round_trip({} if dist.get_rank() == idle else own(dist.get_rank()))


def whole(number: int) -> State:
    return {
        "a": values((11, 5, 3), 10 * number),
        "b": noise(torch.int64, (6, 6, 4), 10 * number + 1),
    }


@check(
    "distributed.other-placement",
    basis=Basis.RELIED_ON,
    likely="A stored chunk is taken to match the target shard. Narrow it by `storage_offsets`.",
    reading=True,
    requires=["protocol.partial-reads", "distributed.shards"],
    extends=["distributed.per-rank-state"],
)
@on_ranks(2)
def other_placement(backend: BackendDriver) -> None:
    """Shards load under another placement: rows as columns, or as whole tensors."""
    at = backend.saved(sharded(whole(1), 0))
    for story, dim in (("columns", 1), ("layers", 2), ("replicas", None)):
        with after(f"Saved as rows and loaded as {story}:"):
            backend.must_load(sharded(whole(1), dim), at)


@check(
    "distributed.other-world-size",
    basis=Basis.RELIED_ON,
    likely="The reader finds files by its own rank or by the present world size.",
    reading=True,
    requires=["distributed.shards"],
    extends=["protocol.partial-reads", "distributed.per-rank-state"],
    cost=Cost.MEDIUM,
)
def other_world_size(backend: BackendDriver) -> None:
    """A checkpoint loads on more ranks than saved it, on fewer, and in a lone process.

    One save has eleven ranks, since rank 10 sorts before rank 2 and begins like rank 1.
    """

    def move(saver: int, *loaders: int) -> None:
        at = backend.location()
        backend.ranks(saver, lambda: backend.save(sharded(whole(saver)), at))
        for loader in loaders:
            with backend.case(f"Saved on {saver or 1} ranks and loaded on {loader or 1}:"):
                backend.ranks(loader, lambda: backend.must_load(sharded(whole(saver)), at))

    move(0, 2)
    move(2, 3, 0)
    if backend.amount(profiles.TRIES_ELEVEN_RANKS):
        move(11, 2)


@check(
    "distributed.overwrite",
    likely="Files of ranks that no longer exist are still read, or one rank's clean-up deletes"
    " another's new files.",
    extends=["protocol.overwrite", "distributed.per-rank-state"],
)
def overwrite(backend: BackendDriver) -> None:
    """Saving over a checkpoint from fewer ranks gives the new one, or is refused by all."""
    at, holds = backend.location(), 1
    backend.ranks(3, lambda: backend.save(sharded(whole(1)), at))
    for world in (2, 0):
        saved = backend.ranks(
            world,
            lambda: backend.try_save(sharded(whole(holds + 1)), at) is None,  # noqa: B023
        )
        require(len(set(saved)) == 1, "The save over a checkpoint raised on only some ranks.")
        holds += all(saved)
        with backend.case(f"{world or 1} ranks saved over a checkpoint of more ranks."):
            backend.in_new_process(lambda: backend.must_load(whole(holds), at))  # noqa: B023


@check(
    "distributed.subgroup",
    basis=Basis.DOCUMENTED,
    likely="The backend asks `torch.distributed` for its rank or runs collectives of its own. Go"
    " by `is_coordinator` and by the order of the plans.",
    only_if=conditions.has_option("process_group", "save", "load"),
    extends=["distributed.per-rank-state"],
)
@on_ranks(3)
def subgroup(backend: BackendDriver) -> None:
    """A process group that leaves out rank 0 saves and loads."""
    group = dist.new_group(list(range(1, dist.get_world_size())))
    at, state = backend.location(), own(dist.get_rank())
    if dist.get_rank() > 0:
        backend.save(state, at, process_group=group)
        backend.must_load(state, at, process_group=group)
