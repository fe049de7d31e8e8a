"""Poison a load target, and compare what was loaded with what was saved, bit for bit."""

import copy
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from conformance.findings import Difference, Violation
from conformance.results import Outcome
from conformance.states.generations import State
from conformance.states.symptoms import symptom
from conformance.states.tensors import bits, from_bits

POISON = "<not loaded>"


def is_branch(value: Any) -> bool:
    """DCP stores each entry of a mapping on its own, and of a list if it holds tensors."""
    if isinstance(value, list):
        return any(isinstance(entry, torch.Tensor) or is_branch(entry) for entry in value)
    return isinstance(value, Mapping)


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each stored item under DCP's name for it. Of a DTensor, this rank's shard."""
    if is_branch(value):
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(entry, (*path, str(key)))
    else:
        yield ".".join(path), value.to_local() if isinstance(value, DTensor) else value


def _mapped(value: Any, tensor: Callable[[torch.Tensor], torch.Tensor], other: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(entry, tensor, other) for key, entry in value.items()}
    if is_branch(value):
        return [_mapped(entry, tensor, other) for entry in value]
    if isinstance(value, DTensor):
        layout = {"shape": value.shape, "stride": value.stride(), "run_check": False}
        local = tensor(value.to_local())
        return DTensor.from_local(local, value.device_mesh, value.placements, **layout)  # type: ignore[arg-type]
    return tensor(value) if isinstance(value, torch.Tensor) else other(value)


def _inverse(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return ~tensor.contiguous()
    inverse = torch.empty(tensor.shape, dtype=tensor.dtype)
    torch.bitwise_not(bits(tensor), out=bits(inverse))
    return inverse


def poisoned(state: State) -> State:
    """A load target in which every bit of every leaf is wrong."""
    return dict(_mapped(state, _inverse, lambda _: POISON))


def frozen(state: State) -> State:
    """A copy that shares nothing with `state`."""
    return dict(_mapped(state, lambda t: from_bits(bits(t), t.dtype, t.shape), copy.deepcopy))


def same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and _same_bytes(bits(a), bits(b))
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | complex):  # tells -0.0 from 0.0, and NaN equals itself
        return pickle.dumps(a) == pickle.dumps(b)
    return bool(a == b)


def _same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.numel() > 4096 and not (a.numel() | int(a.storage_offset()) | int(b.storage_offset())) % 8:
        a, b = a.view(torch.int64), b.view(torch.int64)  # torch takes one element at a time
    return torch.equal(a, b)


def differing(expected: State, loaded: State) -> list[str]:
    got = dict(leaves(loaded))
    return [key for key, leaf in leaves(expected) if not same(leaf, got.get(key, POISON))]


def must_equal(expected: State, loaded: State, verb: str = "loaded as") -> None:
    if not (wrong := differing(expected, loaded)):
        return
    wanted, key = dict(leaves(expected)), wrong[0]
    got = dict(leaves(loaded)).get(key, POISON)
    story = f"{_short(key)} {_difference(wanted[key], got, verb)}"
    if twins := [k for k, v in wanted.items() if isinstance(v, torch.Tensor) and same(v, got)]:
        story += f" It holds the content of {_short(twins[0])}."
    if len(wrong) > 1:
        story += f" {len(wrong)} of {len(wanted)} items differ."
    # Without digits, so that it does not matter which rank is the first to report its own keys.
    signature = re.sub(r"\d", "", repr(wrong))
    is_complex = isinstance(want := wanted[key], torch.Tensor) and want.is_complex()
    difference = Difference(tuple(wrong), conjugated=is_complex and same(want.conj(), got))
    evidence = "" if twins or _is_untouched(want, got) else symptom(key, wanted, got)
    raise Violation(
        Outcome.WRONG_DATA, story, signature=signature, difference=difference, evidence=evidence
    )


def _is_untouched(want: Any, got: Any) -> bool:
    return same(got, POISON) or (isinstance(want, torch.Tensor) and same(got, _inverse(want)))


def _difference(want: Any, got: Any, verb: str) -> str:
    if _is_untouched(want, got):
        return "was left untouched, with no error."
    if not (isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor)):
        return f"was {_short(want)} and {verb} {_short(got)}."
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return f"was {want.dtype} {list(want.shape)} and {verb} {got.dtype} {list(got.shape)}."
    ours, theirs = (bits(t).view(want.numel(), -1) for t in (want, got))
    unequal = (ours != theirs).any(dim=1)
    first = int(unequal.view(torch.uint8).argmax())
    index = (
        [int(i) for i in torch.unravel_index(torch.tensor(first), want.shape)] if want.dim() else []
    )
    return (
        f"differs first at {index}: it was {_element(ours[first], want.dtype)} and {verb}"
        f" {_element(theirs[first], want.dtype)} ({int(unequal.sum())} of {want.numel()} elements)."
    )


def _element(raw: torch.Tensor, dtype: torch.dtype) -> str:
    pattern = "0x" + bytes(reversed(raw.tolist())).hex()
    try:
        return f"{from_bits(raw, dtype, ()).item()!r} ({pattern})"
    except RuntimeError:  # a packed dtype has no Python value
        return pattern


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:60]}... ({len(text)} characters)"


def fates(loaded: State, new: State, old: State | None) -> dict[str, str]:
    """For each tensor loaded into `poisoned(new)`: new, old, untouched or mixed."""
    news, olds = dict(leaves(new)), dict(leaves(old or {}))
    told = {}
    for key, got in leaves(loaded):
        if not isinstance(news[key], torch.Tensor):
            continue
        candidates = [("new", news[key]), ("old", olds.get(key))]
        candidates += [("untouched", _inverse(news[key]))]
        candidates += [(f"mixed (it holds the new {k!r})", v) for k, v in news.items()]
        candidates += [(f"mixed (it holds the old {k!r})", v) for k, v in olds.items()]
        told[key] = next((fate for fate, tensor in candidates if same(got, tensor)), "mixed")
        if told[key] == "mixed" and (got == _inverse(news[key])).any():
            told[key] = "mixed (partly untouched)"
    return told
