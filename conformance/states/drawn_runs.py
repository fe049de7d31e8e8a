"""Training states that are drawn, and that change their structure from one save to the next."""

import collections
import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from conformance.states.comparison import differing, must_equal
from conformance.states.generations import State
from conformance.states.stamped import Stamp
from conformance.states.subclasses import Quantized
from conformance.states.tensors import noise, values


@dataclasses.dataclass
class Progress:
    step: int
    seen: list[int]


def _spawning_generator(n: int) -> object:
    (seeds := numpy.random.SeedSequence(1)).spawn(n)
    return numpy.random.default_rng(seeds)


# Each gives a value of the training loop after `n` steps.
VALUES: dict[str, Callable[[int], object]] = {
    "number": lambda n: n / 3,
    "large integer": lambda n: 2**70 + n,
    "text": lambda n: "é" * n,
    "pair": lambda n: (n, torch.tensor([n, 1])),
    "set": lambda n: {f"file {at}" for at in range(n)},
    "counter": lambda n: collections.Counter("a" + "ab" * n),
    "dataclass": lambda n: Progress(n, [n] * n),
    "growing list": lambda n: list(range(n)),
    "shrinking list": lambda n: [torch.tensor([n, at]) for at in range(n and 5 - n)],
    "growing list of tensors": lambda n: [torch.full([at + 1], n) for at in range(n)],
    "growing dict": lambda n: {at: torch.tensor(n) for at in range(n + 1)},
    "shrinking dict": lambda n: {f"k{at}": torch.tensor(n) for at in range(5 - n if n else 1)},
    "growing tensor": lambda n: values([n, 2], n) if n else None,
    "late tensor": lambda n: values([2, 3], n).t() if n > 1 else None,
    "tensor that becomes None": lambda n: values([2], n) if n == 1 else None,
    "tensor that changes dtype": lambda n: values([3], n).double() / 3 if n else torch.zeros(3),
    "bfloat16": lambda n: torch.tensor(n / 7, dtype=torch.bfloat16),
    "strided tensor": lambda n: values([3, 4], n)[:, 1::2],
    "empty tensor": lambda n: torch.empty(0, 2),
    "frozen tensor": lambda n: values([300], min(n, 1)),
    "tensor with one change": lambda n: torch.zeros(5000).index_fill(0, torch.tensor(2500), n),
}
# A load may refuse these, as torch.load does by default, but must not change them.
OBJECTS: dict[str, Callable[[int], object]] = {
    "Python generator": random.Random,
    "torch generator": lambda n: torch.Generator().manual_seed(n),
    "NumPy generator": _spawning_generator,
    "array": lambda n: numpy.full((2, n + 1), n),
    "deque": lambda n: collections.deque(range(n), maxlen=2),
    "odd keys": lambda n: {"x.y": [{(1, 2): torch.tensor(n)}], "module": {7: n}},
}
TRAITS = ("frozen", "tied", "norm", "bfloat16", "layer named module", "checkpointed", "two groups")
# Kept apart from those, since a manager that refuses one is not judged on the rest of the state.
QUANTIZED, SAVED_COMPILED, RESUMED_COMPILED = "quantized", "saved compiled", "resumed compiled"
OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, amsgrad=True),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
    "NAdam": torch.optim.NAdam,
}


@dataclasses.dataclass(frozen=True)
class RunRecipe:
    traits: tuple[str, ...] = ()
    optimizer: str = "AdamW"
    values: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()  # in bytes, of further buffers of the model

    @property
    def may_be_refused(self) -> bool:
        """Whether a load may raise, as it would with torch.load and `load_state_dict`."""
        is_rewrapped = (SAVED_COMPILED in self.traits) != (RESUMED_COMPILED in self.traits)
        return is_rewrapped or bool(OBJECTS.keys() & self.values)

    def __str__(self) -> str:
        parts = {"A model": (*self.traits, *(f"{n} bytes" for n in self.sizes[:9]))}
        parts |= {"An optimizer": (self.optimizer,), "The loop's values": self.values}
        return "\n".join(f"# {name}: {', '.join(each)}" for name, each in parts.items() if each)


def run_recipes() -> st.SearchStrategy[RunRecipe]:
    def some(names: Any) -> st.SearchStrategy[tuple[str, ...]]:
        return st.lists(st.sampled_from([*names]), max_size=4, unique=True).map(tuple)

    traits = some([*TRAITS, QUANTIZED, SAVED_COMPILED, RESUMED_COMPILED])
    return st.builds(RunRecipe, traits, st.sampled_from([*OPTIMIZERS]), some(VALUES | OBJECTS))


class _Loop:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self.go_to(0)

    def go_to(self, step: int) -> None:
        makers = VALUES | OBJECTS
        self.state: State = {"step": step} | {name: makers[name](step) for name in self._names}

    def state_dict(self) -> State:
        return dict(self.state)

    def load_state_dict(self, state: State) -> None:
        self.state = copy.deepcopy(dict(state))


class DrawnRun:
    """The three states that a manager is given. `seed` is 0 to save, and 1 to resume."""

    def __init__(self, recipe: RunRecipe, seed: int) -> None:
        torch.serialization.add_safe_globals([Progress, Quantized])  # as their libraries would
        torch.manual_seed(seed)
        traits, model = recipe.traits, nn.Module()
        first, last = nn.Linear(2, 2), nn.Linear(2, 2)
        first.bias.requires_grad_("frozen" not in traits)
        last.weight = first.weight if "tied" in traits else last.weight
        model.add_module("first", checkpoint_wrapper(first) if "checkpointed" in traits else first)
        model.add_module("module" if "layer named module" in traits else "last", last)
        model.register_parameter("bias", nn.Parameter(torch.rand(2)))
        if "norm" in traits:
            model.add_module("norm", nn.BatchNorm1d(2))
        for number, size in enumerate(recipe.sizes):
            model.register_buffer(f"b{number}", noise(torch.uint8, [size], 99 * seed + number))
        self._model = model.bfloat16() if "bfloat16" in traits else model
        if QUANTIZED in traits:
            model.register_parameter("table", nn.Parameter(Quantized.full(seed + 1), False))
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": trained[:1], "lr": 0.5}, {"params": trained[1:]}]
        self._optimizer = OPTIMIZERS[recipe.optimizer](
            groups if "two groups" in traits else trained
        )
        self._loop = _Loop(recipe.values)
        is_compiled = (RESUMED_COMPILED if seed else SAVED_COMPILED) in traits
        given = torch.compile(model, backend="eager") if is_compiled else model
        self.states = {"model": given, "optimizer": self._optimizer, "train_state": self._loop}

    def train_to(self, stamp: Stamp) -> None:
        """Train up to that step."""
        for step in range(self._loop.state["step"] + 1, stamp.step + 1):
            for group in self._optimizer.param_groups:
                group["lr"] *= 0.9
                for parameter in group["params"]:
                    parameter.grad = parameter.detach() + step
            self._optimizer.step()
            for buffer in self._model.buffers():
                buffer.add_(1)
            self._loop.go_to(step)

    def must_have_resumed(self, saved: "DrawnRun") -> None:
        """Raise unless this run holds the saved one's values, exactly or as torch restores them.

        An optimizer's `load_state_dict` casts its state to the dtype of the parameters, which
        rounds NAdam's float32 product for a bfloat16 model. That is no fault of a manager's.
        """
        if differing(saved.flat(), self.flat()):
            saved._optimizer.load_state_dict(saved._optimizer.state_dict())
            must_equal(saved.flat(), self.flat(), verb="was resumed as")

    def read(self) -> dict[str, Stamp | None]:
        step = self._loop.state.get("step")
        return {"train_state.step": Stamp(step, min(1, step)) if type(step) is int else None}

    def flat(self) -> State:
        """Every value, under a name that also tells the types of its keys and containers."""
        moments = {n: self._optimizer.state.get(p, {}) for n, p in self._model.named_parameters()}
        rates = [group["lr"] for group in self._optimizer.param_groups]
        model = dict(self._model.state_dict())
        return dict(
            _flat("", {"model": model, "moments": moments, "lr": rates, **self._loop.state})
        )


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list):
        entries = dict(value if isinstance(value, Mapping) else enumerate(value))
        yield f"the keys of {name or 'the state'}", tuple(sorted(map(repr, entries)))
        for key, entry in entries.items():
            yield from _flat(f"{name}[{key!r}]" if name else str(key), entry)
    else:
        yield name, _comparable(value)


def _comparable(value: Any) -> Any:
    """Plain data in place of an object that cannot be compared."""
    match value:
        case Quantized():
            return repr(value)
        case random.Random():
            return "Random", value.getstate()
        case torch.Generator():
            return "torch.Generator", value.get_state()
        case numpy.random.Generator():  # before NumPy 2, a copy forgets how many it has spawned
            bits: Any = copy.deepcopy(value).bit_generator
            return {"children spawned": bits._seed_seq.n_children_spawned, **bits.state}
        case numpy.ndarray() | collections.deque():
            return repr(value)
    return value
