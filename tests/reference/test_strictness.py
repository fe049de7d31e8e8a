"""A load takes every entry, updates the live objects in order, and checks what they then hold."""

import collections
import cProfile
import dataclasses
import itertools
import pstats

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from reference_impl import ReferenceReader, ReferenceWriter, ResumeError
from tests.reference.places import Holder, load, local_place, named, round_trip, states_at
from tests.reference.recipes import Accumulating, Forgetful, Progress
from tests.reference.subclasses import quantized

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is ")


def stack(depth):
    return {"model": nn.Sequential(*(nn.Linear(1, 1) for _ in range(depth)))}


def test_a_shallower_model_is_refused_and_its_job_deletes_no_step(disk):
    with disk.open(stack(3)) as manager:
        manager.save(1)
    with disk.open(stack(2), keep_latest_k=1) as manager:
        with pytest.raises(ResumeError, match=r"model\.2\.weight.*allow_unused"):
            manager.load()
        assert manager.save(2) and manager.save(3)
    assert disk.entries() == named(1, 3)
    initial = {"folder": f"{disk.folder}/next", "initial_load_path": f"{disk.folder}/step-1"}
    with pytest.raises(ResumeError, match="allow_unused"):
        load(disk, stack(2), **initial)
    resumed = load(disk, stack(2), allow_unused=["model.2"], **initial)
    assert resumed.unused == ("model.2.bias", "model.2.weight")


def test_a_state_that_is_left_out_needs_consent(disk):
    disk.save(1)
    with pytest.raises(ResumeError, match=r"Nothing takes.*progress"):
        load(disk, {"model": nn.Linear(3, 2)})
    for pattern in "prog*", "progress.step":
        resumed = load(disk, {"model": nn.Linear(3, 2)}, allow_unused=[pattern])
        assert resumed.unused == ("progress",)


def block(value):
    made = nn.Module()
    made.scale, made.module = nn.Parameter(torch.tensor(value)), nn.Module()
    made.module.scale = nn.Parameter(torch.tensor(-value))
    return made


WRAPPERS = [lambda m: m, nn.DataParallel, lambda m: torch.compile(m, backend="eager")]


@pytest.mark.parametrize("by", ["the manager", "stock DCP"])
def test_a_layer_that_is_named_like_a_wrapper_is_no_wrapper(tmp_path, by):
    for at, (before, after) in enumerate(itertools.product(WRAPPERS, repeat=2)):
        place, saved = local_place("dcp", tmp_path / str(at)), {"model": before(block(1.0))}
        if by == "stock DCP":
            dcp.save(saved, checkpoint_id=f"{place.folder}/step-1")
            load(place, {"model": after(live := block(0.0))})
        else:
            round_trip(place, saved, {"model": after(live := block(0.0))})
        assert (live.scale.item(), live.module.scale.item()) == (1, -1)


class Drawing(Holder):
    def load_state_dict(self, values):
        super().load_state_dict(values)
        torch.rand(1)


def test_states_are_restored_in_the_order_given(disk):
    states = {"sampler": Drawing(n=1), "random": torch.default_generator}
    before = torch.get_rng_state()
    round_trip(disk, states, states)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ResumeError, match=r"\['random'\].*a later state"):
        load(disk, dict(reversed(states.items())))


class Overwriting(Holder):
    """Like an average of the weights that puts itself into the model."""

    def load_state_dict(self, values):
        super().load_state_dict(values)
        self.model.weight.data.fill_(9)


def test_a_model_that_comes_later_wins_and_one_that_came_earlier_is_checked(disk):
    average, model = Overwriting(n=1), nn.Linear(1, 1)
    average.model, weight = model, model.weight.item()
    round_trip(disk, {"average": average, "model": model}, {"average": average, "model": model})
    assert model.weight.item() == weight
    with pytest.raises(ResumeError, match=r"model\.weight"):
        load(disk, {"model": model, "average": average})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_resumes(disk):
    saved, live = (torch.jit.script(nn.Sequential(nn.Linear(1, 1))) for _ in range(2))
    round_trip(disk, {"model": saved}, {"model": live})
    assert live.state_dict() == saved.state_dict()


def test_load_state_dict_gets_tensors_of_its_own(disk):
    live = Accumulating(total=torch.zeros(1))
    round_trip(disk, {"sum": Accumulating(total=torch.ones(1))}, {"sum": live})
    assert live.values["total"].item() == 1


def test_an_object_that_was_written_for_dcp_load_is_filled_in_place(disk):
    live = Forgetful(total=torch.zeros(1))
    round_trip(disk, {"sum": Forgetful(total=torch.ones(1))}, {"sum": live})
    assert live.values["total"].item() == 1


def test_a_parameter_that_an_object_adopts_stays_the_optimizers(disk):
    live = Holder(alpha=(alpha := nn.Parameter(torch.zeros(1))))
    round_trip(disk, {"agent": Holder(alpha=nn.Parameter(torch.ones(1)))}, {"agent": live})
    assert live.values["alpha"] is alpha and alpha.item() == 1


CHANGES = {
    "value": lambda values: {**values, "n": 0},
    "type": lambda values: {**values, "n": 1.0},
    "dtype": lambda values: {**values, "t": values["t"].double()},
    "shape": lambda values: {**values, "t": values["t"].view(2, 1)},
    "layout": lambda values: {**values, "t": values["t"].to_sparse()},
    "in place": lambda values: {**values, "t": values["t"].mul_(2)},
    "dropped": lambda values: {"n": values["n"]},
    "added": lambda values: {**values, "more": 1},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_load_that_leaves_something_else_raises(disk, change):
    live = Holder(n=0, t=torch.zeros(2))
    live.load_state_dict = lambda values: Holder.load_state_dict(live, CHANGES[change](values))
    with pytest.raises(ResumeError, match="do not hold the stored value"):
        round_trip(disk, {"it": Holder(n=1, t=torch.ones(2))}, {"it": live})


def test_allow_unused_lets_an_object_ignore_an_entry(disk):
    saved, live = ({"clock": Forgetful(started=n)} for n in (1, 2))
    resumed = round_trip(disk, saved, live, allow_unused=["clock.started"])
    assert resumed.unused == ("clock.started",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    n: int
    seen: list


def test_objects_inside_containers_are_updated_in_place(disk):
    def objects(n):
        return [Progress(n, [n]), (Progress(n, []),), Frozen(n, [n]), numpy.random.default_rng(n)]

    saved, live = objects(1), objects(0)
    saved[3].spawn(2)
    progress, (inner,), frozen, generator = live
    seen = progress.seen
    round_trip(disk, {"loop": {"all": saved}}, {"loop": {"all": live}})
    assert (progress.step, seen, inner.step, frozen.seen, live[2].n) == (1, [1], 1, [1], 1)
    assert generator.spawn(1)[0].random() == saved[3].spawn(1)[0].random()


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (numpy.ones(3), numpy.ones(2)),
        (numpy.ones(2), numpy.ones(2, int)),
        (collections.deque([1], 2), collections.deque(maxlen=3)),
        (None, Progress(0, [])),
        ({"step": 1}, Progress(0, [])),
        ([1], {2}),
    ],
    ids=["shape", "dtype", "maxlen", "none", "dict", "list"],
)
def test_an_object_that_cannot_be_updated_is_replaced_only_on_request(disk, saved, live):
    with pytest.raises(ResumeError, match=r"loop\.it.*allow_resize"):
        round_trip(disk, {"loop": {"it": saved}}, {"loop": (loop := {"it": live})})
    assert loop["it"] is live
    load(disk, {"loop": loop}, allow_resize=["loop.it"])
    assert repr(loop["it"]) == repr(saved)


def test_a_tensor_that_is_not_live_yet_keeps_its_memory_format(disk):
    saved = torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last)
    round_trip(disk, {"cache": {"t": saved}}, {"cache": (live := {})}, async_mode="thread")
    assert live["t"].stride() == saved.stride()


def with_table(value):
    model = nn.Linear(1, 1)
    model.table = nn.Parameter(quantized(value), requires_grad=False)
    return model


@pytest.mark.parametrize("by", ["the manager", "stock DCP"])
def test_a_tensor_subclass_comes_back_as_it_was(disk, by):
    saved = {"model": with_table(5), "late": {"moment": quantized(6)}}
    live = {"model": with_table(0), "late": {}}
    if by == "stock DCP":
        dcp.save(saved, storage_writer=ReferenceWriter(f"{disk.folder}/step-1"))
        load(local_place("dcp", disk.folder), live)
    else:
        round_trip(disk, saved, live, async_mode="thread")
    assert repr(live["model"].table.detach()) == repr(quantized(5))
    assert repr(live["late"]) == repr(saved["late"])


def test_a_large_tensor_subclass_is_not_taken_for_one_of_its_parts(disk):
    saved = TwoTensor(torch.full((10_000,), 1.0), torch.full((10_000,), 2.0))
    live = TwoTensor(torch.zeros(10_000), torch.zeros(10_000))
    dcp.save({"pair": saved}, storage_writer=ReferenceWriter(disk.folder))
    with torch.serialization.safe_globals([TwoTensor]):
        dcp.load({"pair": live}, storage_reader=ReferenceReader(disk.folder))
    assert torch.equal(live.a, saved.a) and torch.equal(live.b, saved.b)


class Shards(torch.Tensor):
    def __create_write_items__(self, name, value):
        return []


def test_sharding_of_another_kind_is_refused_at_the_save_and_the_load(disk):
    annotated = torch.ones(2)  # as CheckpointableTensor of torch 2.14 has it
    annotated.global_shape, annotated.global_offsets = (4,), ((2,),)
    annotated.local_offsets, annotated.local_sizes = ((0,),), ((2,),)
    with disk.open({"t": torch.ones(2)}) as manager:
        manager.save(1)
    for tensor in annotated, torch.ones(2).as_subclass(Shards):
        with disk.open({"t": tensor}) as manager:
            for call in manager.load, manager.save:
                with pytest.raises(TypeError, match="sharded in a way of its own"):
                    call(1)


class Unloadable(Exception):
    def __init__(self, host, port):
        super().__init__(f"{host}:{port}")


@pytest.mark.parametrize("mode", ["disabled", "thread"])
def test_every_save_is_known_to_load_before_a_step_is_deleted(disk, mode):
    states = states_at(1) | {"failures": [None]}
    with disk.open(states, keep_latest_k=1, async_mode=mode) as manager:
        manager.save(1)
        states["failures"][0] = Unloadable("here", 80)
        with pytest.raises(TypeError, match="cannot be unpickled"):
            manager.save(2)
    assert disk.entries() == named(1)


@pytest.mark.parametrize("is_fresh", [True, False])
def test_the_work_of_a_load_grows_in_proportion_to_the_keys(disk, is_fresh):
    def calls(count):
        saved = {f"file-{n}": {n: n} for n in range(count)}
        live = {} if is_fresh else saved
        with cProfile.Profile() as profile:
            round_trip(disk, {"read": saved}, {"read": live}, folder=f"{disk.folder}/{count}")
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) < 4.2 * calls(50)
