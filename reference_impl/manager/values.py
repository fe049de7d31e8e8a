"""Single values: whether one can be restored, what tells two apart, and how one goes back."""

import io
import pickle
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy
import torch
import xxhash
from torch.distributed.tensor import DTensor

from reference_impl import compat

# Each kind of generator, and how one takes over the state of another.
_GENERATORS: dict[type, Callable[[Any, Any], object]] = {
    torch.Generator: lambda live, loaded: live.set_state(loaded.get_state()),
    random.Random: lambda live, loaded: live.setstate(loaded.getstate()),
    numpy.random.RandomState: lambda live, loaded: live.set_state(loaded.get_state(legacy=False)),
    numpy.random.Generator: lambda live, loaded: setattr(
        live.bit_generator, "state", loaded.bit_generator.state
    ),
}
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_REFILLED = (list, set, deque, bytearray)


def obstacle(value: Any) -> str | None:
    """Why `value` could be stored but not loaded, or None."""
    if isinstance(value, DTensor) and any(p.is_partial() for p in value.placements):
        return "is a DTensor with a pending reduction. Redistribute it first"
    if isinstance(value, torch.Tensor):
        local = compat.local_part(value)
        if local.is_meta:
            return "is a meta tensor, which has no values"
        if local.layout is not torch.strided or local.is_nested or local.is_quantized:
            return "is a sparse, nested or quantized tensor. Store a dense one"
        value = torch.empty(1, dtype=local.dtype)
    elif type(value) in _SCALARS:
        return None
    try:
        file = io.BytesIO()
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError, KeyError) as error:
        return f"cannot be pickled: {error!r}"
    try:
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    except Exception as error:
        return f"is pickled, but cannot be unpickled: {error!r}"
    return None


def is_generator(value: Any) -> bool:
    return isinstance(value, tuple(_GENERATORS))


def goes_back_in_place(value: Any) -> bool:
    return is_generator(value) or isinstance(value, (*_REFILLED, numpy.ndarray, torch.Tensor))


def fits_in_place(live: Any, loaded: Any) -> bool:
    if isinstance(live, numpy.ndarray | torch.Tensor) and type(live) is type(loaded):
        writable = not isinstance(live, numpy.ndarray) or live.flags.writeable
        return writable and (live.shape, live.dtype) == (loaded.shape, loaded.dtype)
    return any(isinstance(live, k) and isinstance(loaded, k) for k in (*_GENERATORS, *_REFILLED))


def put_back(live: Any, loaded: Any, filled: set[int] | None) -> Any:
    """`loaded`, in the live object where that is possible, so that references to it stay good.

    `filled` has the objects that are taken. With None, only generators are updated in place.
    """
    if type(live) is type(loaded) and type(live) in (list, tuple) and len(live) == len(loaded):
        loaded = type(live)(put_back(*pair, filled) for pair in zip(live, loaded, strict=True))
    elif type(live) is type(loaded) is dict:
        loaded = {key: put_back(live.get(key), item, filled) for key, item in loaded.items()}
    if type(live) in _SCALARS or not fits_in_place(live, loaded):
        return loaded
    if is_generator(live):
        next(take for kind, take in _GENERATORS.items() if isinstance(live, kind))(live, loaded)
        return live
    if filled is None or id(live) in filled:
        return loaded
    filled.add(id(live))
    if isinstance(live, torch.Tensor):
        compat.local_part(live).copy_(compat.local_part(loaded))
    elif isinstance(live, numpy.ndarray):
        live[...] = loaded
    else:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(loaded)
    return live


def fingerprint(value: Any) -> bytes:
    """Equal only for equal values, and the same in each process for all ordinary ones."""
    digest = xxhash.xxh3_128()

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                local = compat.local_part(item)
                digest.update(raw_bytes(local))
                return str(local.dtype), *local.shape
            if type(item) in (set, frozenset):  # their order depends on the process
                return sorted(map(fingerprint, item))
            return None

    digest.update(stable_pickle(value, Pickler))
    return digest.digest()


def stable_pickle(value: Any, kind: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    """Without the memo, which tells one string that is used twice from two equal ones."""
    try:
        pickler = kind(file := io.BytesIO())
        pickler.fast = True
        pickler.dump(value)
    except (ValueError, RecursionError):  # it refers to itself
        kind(file := io.BytesIO()).dump(value)
    return file.getvalue()


def holds_tensor(value: Any) -> bool:
    found = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, torch.Tensor | torch.UntypedStorage):
                found.append(item)
                return 0
            return None

    if type(value) not in _SCALARS:
        Pickler(io.BytesIO()).dump(value)
    return bool(found)


def is_stable_key(key: Any) -> bool:
    """Whether a copy of `key` in another process finds the same item, under the same name."""
    if isinstance(key, str):
        return True
    try:
        copy = pickle.loads(pickle.dumps(key))
        return copy in {key} and str(copy) == str(key)
    except Exception:
        return False


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The values in row-major order. They share the memory of a contiguous tensor on the host."""
    plain = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data
