"""A backend gets and delivers data only through the planner, and keeps what it is handed."""

import dataclasses
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex

from conformance.adapter import Location
from conformance.checks import conditions
from conformance.checks.registry import check
from conformance.checks.roundtrip.contents import large_matrix
from conformance.drivers.backend import BackendDriver
from conformance.drivers.planners import RawBytes, RawBytesBack, Tiling
from conformance.drivers.workspace import calling
from conformance.findings import require
from conformance.results import Basis, Outcome
from conformance.states.comparison import must_equal, poisoned
from conformance.states.generations import State, generation
from conformance.states.recipes import build, recipe
from conformance.states.tensors import noise, values


class Halving(dcp.DefaultSavePlanner):
    """Saves float16, as strided views: the state itself holds neither."""

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        for item in plan.items:
            assert item.tensor_data is not None
            item.tensor_data.properties.dtype = torch.float16
        return plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        data: Any = super().resolve_data(write_item)
        return data.half().t().contiguous().t()


class Dropping(dcp.DefaultSavePlanner):
    """Drops `w0` in the global plan, as deduplication does, and then refuses to resolve it."""

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> Any:
        del self.state_dict["w0"]
        kept = [item for item in all_plans[0].items if item.index.fqn != "w0"]
        return super().create_global_plan([dataclasses.replace(all_plans[0], items=kept)])


class Reversing(dcp.DefaultSavePlanner):
    """Hands the writer the plan's items in another order than it has seen before."""

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return dataclasses.replace(new_plan, items=new_plan.items[::-1])


@check(
    "protocol.save-planner",
    basis=Basis.DOCUMENTED,
    likely="The writer reads `planner.state_dict`, or keeps an earlier plan. Write the items of"
    " the plan given to `write_data`, with data from `resolve_data`.",
    only_if=conditions.ANY_PLANNER,
    extends=["roundtrip.views"],
)
def save_planner(backend: BackendDriver) -> None:
    """A writer stores the final plan's items, as the planner's `resolve_data` gives them."""
    state = generation(1)
    rounded = {key: tensor.half().float() for key, tensor in state.items()}
    cases = {
        "rounds each tensor to float16 in resolve_data": (Halving(), rounded),
        "drops an item in create_global_plan": (Dropping(), {k: state[k] for k in list(state)[1:]}),
        "reorders the items in finish_plan": (Reversing(), state),
    }
    for story, (planner, expected) in cases.items():
        with backend.case(f"The planner {story}."):
            backend.must_load(expected, backend.saved(state, planner=planner))


class Detour(dcp.DefaultLoadPlanner):
    """Hands out scratch tensors, which reach the state, doubled, only in `commit_tensor`."""

    def __init__(self) -> None:
        super().__init__()
        self.scratch: dict[str, torch.Tensor] = {}
        self.commits: list[tuple[str, bool]] = []

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        scratch = self.scratch[read_item.dest_index.fqn] = torch.full(read_item.lengths, -1.0)
        return scratch

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        key = read_item.dest_index.fqn
        resolved = key in self.scratch and self.scratch[key].data_ptr() == tensor.data_ptr()
        self.commits.append((key, resolved))
        self.state_dict[key].copy_(tensor * 2)


class Swapping(dcp.DefaultLoadPlanner):
    """Sends each stored tensor to the key of another, as late as `finish_plan`."""

    def finish_plan(self, new_plan: dcp.LoadPlan) -> dcp.LoadPlan:
        other = {"w0": "w1", "w1": "w0"}
        items = [
            dataclasses.replace(item, dest_index=MetadataIndex(other[item.dest_index.fqn]))
            for item in new_plan.items
        ]
        return dataclasses.replace(new_plan, items=items)


@check(
    "protocol.load-planner",
    basis=Basis.DOCUMENTED,
    likely="Look data up by `storage_index`, fill the tensor from `resolve_tensor`, and then pass"
    " that same tensor to `commit_tensor`.",
    only_if=conditions.ANY_PLANNER,
    reading=True,
    extends=["protocol.read-future"],
)
def load_planner(backend: BackendDriver) -> None:
    """A reader fills the tensor from `resolve_tensor` and then commits it, once for each item."""
    state = {**generation(1, items=2), "scalar": values((), 0)}
    at, detour = backend.saved(state), Detour()
    with backend.case("The planner doubles each tensor in commit_tensor."):
        backend.must_load({key: tensor * 2 for key, tensor in state.items()}, at, planner=detour)
        committed = sorted(key for key, _ in detour.commits)
        require(committed == sorted(state), f"commit_tensor was called for {committed}.")
        require(
            all(resolved for _, resolved in detour.commits),
            "commit_tensor was given another tensor than resolve_tensor had returned.",
        )
    with backend.case("The planner sends each tensor to the other's key."):
        backend.must_load({"w0": state["w1"], "w1": state["w0"]}, at, planner=Swapping())
    with backend.unless_unsupported(), backend.case("The planner swaps the keys of two values."):
        at = backend.saved({"w0": 10, "w1": 11})
        backend.must_load({"w0": 11, "w1": 10}, at, planner=Swapping())


def must_load_in_tiles(
    backend: BackendDriver, state: State, at: Location, *, together: bool
) -> None:
    """The last tile comes first. All tensors of `state` have the same number of dimensions."""
    target = poisoned(state)
    tiles = range(2 ** next(iter(state.values())).dim())[::-1]
    loads = [tiles] if together else [[tile] for tile in tiles]
    with backend.case(f"Each tensor is read as {len(tiles)} tiles, {len(loads[0])} at a time."):
        for chosen in loads:
            backend.load(target, at, planner=Tiling(*chosen))
        must_equal(state, target)


def matrices() -> State:
    return {"a": values((7, 9), 0), "b": noise(torch.int16, (6, 6), 1)}


@check(
    "protocol.partial-reads",
    basis=Basis.RELIED_ON,
    likely="`storage_offsets` or `lengths` is ignored in some dimension. Narrow the stored chunk in"
    " every one.",
    only_if=conditions.ANY_PLANNER,
    reading=True,
    extends=["roundtrip.sizes"],
)
def partial_reads(backend: BackendDriver) -> None:
    """A ReadItem gets exactly the box that it names, of a stored chunk of any size."""
    large = build(recipe(large_matrix(backend)))
    for state in (matrices(), {"a": values((7,), 0)}, {"a": values((3, 4, 3, 5), 0)}, large):
        must_load_in_tiles(backend, state, backend.round_trip(state), together=False)


@check(
    "protocol.chunk-read-twice",
    basis=Basis.RELIED_ON,
    likely="ReadItems are keyed by `storage_index`, or a stream can only go forward.",
    only_if=conditions.ANY_PLANNER,
    reading=True,
    requires=["protocol.partial-reads"],
)
def chunk_read_twice(backend: BackendDriver) -> None:
    """Several ReadItems of one plan may read the same stored chunk.

    torch's planner does this when a rank holds several shards of a tensor that was saved whole.
    """
    must_load_in_tiles(backend, matrices(), backend.round_trip(matrices()), together=True)


@check(
    "protocol.bytes-are-opaque",
    basis=Basis.DOCUMENTED,
    likely="The backend decodes, pads or trims BYTE_IO items, or hands over a stream that is not at"
    " its start.",
    only_if=conditions.ANY_PLANNER,
    reading=True,
    extends=["roundtrip.non-tensor-values"],
)
def bytes_are_opaque(backend: BackendDriver) -> None:
    """`load_bytes` gets exactly the bytes that `resolve_data` gave, in whatever format."""
    state = {"a": b"not a pickle\0\0", "b": b"\xff\r\n" * 1000, "c": b"\0"}
    backend.must_load(state, backend.saved(state, planner=RawBytes()), planner=RawBytesBack())
    backend.trial("raw bytes")


def summary(metadata: dcp.Metadata) -> dict[str, Any]:
    return {
        key: (
            entry.properties.dtype,
            list(entry.size),
            sorted((list(chunk.offsets), list(chunk.sizes)) for chunk in entry.chunks),
        )
        if isinstance(entry, dcp.TensorStorageMetadata)
        else type(entry).__name__
        for key, entry in metadata.state_dict_metadata.items()
    }


class Noting(dcp.DefaultSavePlanner):
    """Notes the metadata before the writer can change it."""

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> Any:
        plans, metadata = super().create_global_plan(all_plans)
        self.noted = summary(metadata)
        return plans, metadata


@check(
    "protocol.metadata-recovered",
    basis=Basis.DOCUMENTED,
    likely="`read_metadata` rebuilds the metadata from the data, and loses part of it.",
    only_if=conditions.ANY_PLANNER,
    reading=True,
)
def metadata_recovered(backend: BackendDriver) -> None:
    """`read_metadata` gives each item's kind, dtype, shape and chunks as `finish` received them."""
    tensors = {"a": values((2, 3), 0), "n": {"b": values((), 1).bfloat16(), "c": torch.arange(4)}}
    for state in (tensors, {**tensors, "step": 7}):
        with backend.unless_unsupported():
            at = backend.saved(state, planner=(planner := Noting()))
            with calling("read_metadata()", Outcome.UNLOADABLE):
                found = summary(backend.reader(at).read_metadata())
            for key in sorted({*planner.noted, *found}):
                was, now = planner.noted.get(key, "absent"), found.get(key, "absent")
                require(was == now, f"{key!r} was {was}, and was read back as {now}.")
            backend.trial(len(state))


class Annotating(dcp.DefaultSavePlanner):
    """Sends a note from the local plan to the global one, and on to the final one."""

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        return dataclasses.replace(plan, planner_data={**plan.planner_data, "note": ("a", 1)})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        self.received = new_plan.planner_data
        return new_plan


@check(
    "protocol.planner-data-recovered",
    basis=Basis.DOCUMENTED,
    likely="A plan or the metadata is rebuilt without `planner_data`. Use `dataclasses.replace`.",
    only_if=conditions.ANY_PLANNER,
)
def planner_data_recovered(backend: BackendDriver) -> None:
    """The planner's own data survives in the plans and in the metadata.

    torch needs it to rebuild a nested state from a checkpoint alone.
    """
    state, planner = {"model": {"layers": [values((2,), 0)]}}, Annotating()
    expected = {"model.layers.0": ("model", "layers", 0), "note": ("a", 1)}
    at = backend.saved(state, planner=planner)
    require(planner.received == expected, f"finish_plan got planner_data={planner.received!r}.")
    with calling("read_metadata()", Outcome.UNLOADABLE):
        found = backend.reader(at).read_metadata().planner_data
    require(found == expected, f"planner_data was {expected}, and was read back as {found!r}.")
    backend.trial("nested")


@check(
    "protocol.empty-plans",
    basis=Basis.RELIED_ON,
    likely="The first item or result is taken for granted, or a future is never completed.",
    reading=True,
)
def empty_plans(backend: BackendDriver) -> None:
    """A plan with no items is saved and loaded like any other."""
    with backend.case("The state is empty."):
        backend.round_trip({})
    at = backend.round_trip(generation(1))
    with backend.case("The load asks for nothing that the checkpoint has."):
        target = poisoned({"other": values((2,), 0)})
        backend.load(target, at, planner=backend.load_planner(lenient=True))
        must_equal(poisoned({"other": values((2,), 0)}), target)
