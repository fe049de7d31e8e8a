"""The oracle itself: content, poison and comparison."""

import pytest
import torch

from conformance.findings import Violation
from conformance.states.comparison import differing, fates, must_equal, poisoned, same
from conformance.states.generations import generation
from conformance.states.tensors import DTYPES, bits, noise, nudged, patterns


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_wrong_bit_is_found_and_poison_differs_everywhere(dtype):
    state = {"t": noise(dtype, [2, 3], 0)}
    assert (bits(poisoned(state)["t"]) != bits(state["t"])).all()
    must_equal(state, {"t": noise(dtype, [2, 3], 0)})
    with pytest.raises(Violation, match=r"differs first at \[1, 2\]"):
        must_equal(state, {"t": nudged(state["t"], -1)})


@pytest.mark.parametrize("words", [1, 511, 512, 513, 1 << 18, (1 << 18) + 1])
def test_noise_of_any_size_repeats_no_word_and_has_its_own_memory(words):
    both = [noise(torch.int64, [words], seed) for seed in (0, 1)]
    assert torch.cat(both).unique().numel() == 2 * words
    assert both[0].untyped_storage().nbytes() == 8 * words


def test_narrow_types_are_exhaustive_and_wide_ones_have_their_edges():
    assert patterns(torch.bfloat16).view(torch.int16).unique().numel() == 2**16
    assert set(bits(patterns(torch.bool)).tolist()) == {0, 1}
    edges = {0, -(2**31), 1, 0x7F800000, 0x7F800001, 0x7FC00000}
    assert edges <= set(patterns(torch.float32).view(torch.int32).tolist())


@pytest.mark.parametrize(("start", "size"), [(0, 8192), (8, 8192), (1, 8192), (0, 8195)])
def test_a_wrong_bit_at_either_end_of_a_large_tensor_is_found(start, size):
    tensor = noise(torch.uint8, [start + size], 0)[start:]
    assert same(tensor, tensor.clone())
    assert not any(same(tensor, nudged(tensor, byte)) for byte in (0, -1))


def test_values_are_compared_by_type_and_bits():
    saved = {"nan": float("nan"), "zero": -0.0, "flag": True, "pair": (1, 2), "set": {1}}
    loaded = {"nan": float("nan"), "zero": 0.0, "flag": 1, "pair": [1, 2], "set": {1}}
    assert differing(saved, loaded) == ["zero", "flag", "pair"]


def test_each_tensor_of_a_mixture_is_told_apart():
    old, new = generation(1), generation(2)
    loaded = poisoned(new) | {"w0": old["w0"], "w1": new["w1"], "w2": nudged(new["w2"], 0)}
    assert fates(loaded, new, old) == {"w0": "old", "w1": "new", "w2": "mixed", "w3": "untouched"}
