"""Stand-ins for what a step of training does to a state."""

from collections.abc import Callable

import torch

from conformance.states.comparison import leaves
from conformance.states.generations import State
from conformance.states.tensors import COMMON_DTYPES, values


def change(state: State) -> None:
    """Change every tensor in place, through `.data`, so that no version counter tells of it."""
    for _, leaf in leaves(state):
        if not isinstance(leaf, torch.Tensor):
            continue
        if leaf.dtype == torch.bool:
            leaf.data.logical_not_()
        elif leaf.dtype in COMMON_DTYPES:
            leaf.data.add_(1)
        else:  # torch has no arithmetic for most of these
            leaf.data.view(torch.uint8).add_(1)


def _through_numpy(state: State, _: int) -> None:
    for tensor in state.values():
        tensor.numpy()[...] += 1


def _one_element(state: State, n: int) -> None:
    tensor = state["w1"].data.view(-1)
    tensor[(7 * n + 3) % len(tensor)] += 1


def _swap(state: State, _: int) -> None:
    state["w0"].data, state["w2"].data = state["w2"].data, state["w0"].data


def _shrink(state: State, _: int) -> None:
    state.pop(next((key for key in state if key.startswith("extra")), ""), None)


def _retype(state: State, _: int) -> None:
    state["w1"] = state["w1"].to(torch.float32 if state["w1"].element_size() > 4 else torch.float64)


# How a state with the keys w0 to w2 changes between two saves. The number is new each time.
ROUTES: dict[str, Callable[[State, int], object]] = {
    "in place": lambda state, _: [tensor.add_(1) for tensor in state.values()],
    "through .data": lambda state, _: change(state),
    "through NumPy": _through_numpy,
    "one tensor": lambda state, _: state["w0"].add_(1),
    "one element": _one_element,
    "nothing": lambda state, _: None,
    "new tensors": lambda state, n: state.update({k: t + n for k, t in state.items()}),
    "swapped memory": _swap,
    "reordered values": lambda state, _: state["w0"].data.copy_(state["w0"].flip(0)),
    "one more key": lambda state, n: state.update({f"extra{n}": values((5,), n)}),
    "shape": lambda state, n: state.update(w2=values((4 + 37 * n % 29, 4), n)),
    "dtype": _retype,
    "one key less": _shrink,
}
