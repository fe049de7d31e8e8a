"""The model as whole tensors in safetensors files, laid out as Hugging Face does it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reference_impl.manager import manifest, parts, snapshot, trees
from reference_impl.manager.config import MODEL
from reference_impl.manager.ranks import Ranks
from reference_impl.stores.base import Store
from reference_impl.writer import compact

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FILE_BYTES = 2 << 30  # rank 0 holds one file's tensors at a time


def write_safetensors(model: Any, store: Store, dtype: torch.dtype | None, ranks: Ranks) -> None:
    """Collective. The file that a loader looks for is written last."""
    from safetensors.torch import save

    def require_room() -> None:
        if found := {WEIGHTS, INDEX}.intersection(store.names()):
            raise FileExistsError(f"the folder already holds {found.pop()}")

    ranks.first(require_room)
    convert = snapshot.converter(detach=False, dtype=None)
    taken = ranks.each(lambda: snapshot.Camera(()).take({MODEL: model}, convert))
    statistics = set().union(*ranks.gather(lambda: taken.statistics))
    if clashes := manifest.find_variants(taken, ranks).keys() - statistics:
        raise ValueError(f"the ranks have different values for {sorted(clashes)[:5]}")
    tensors = ranks.each(lambda: _tensors(model, taken))
    holders: dict[str, tuple[int, int]] = {}
    for rank, sizes in enumerate(ranks.gather(lambda: {n: t.nbytes for n, t in tensors.items()})):
        for name, size in sizes.items():
            holders.setdefault(name, (rank, size))
    groups = list(_group({name: size for name, (_, size) in holders.items()}))
    files, cast = dict[str, str](), snapshot.converter(detach=False, dtype=dtype)

    def fetch(name: str) -> Any:
        value, holder = tensors.get(name), holders[name][0]
        if isinstance(value, DTensor):
            value = value.full_tensor()
        return ranks.to_first(
            compact(cast(value)).clone() if ranks.rank == holder else None, holder
        )

    def publish(name: str, make: Any) -> None:
        ranks.first(lambda: store.publish(name, make()))

    config: Any = getattr(getattr(model, "module", model), "config", None)
    if ranks.first(lambda: hasattr(config, "to_json_string")):
        publish("config.json", lambda: config.to_json_string().encode())
    for number, names in enumerate(groups, start=1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else WEIGHTS
        whole = {name: fetch(name) for name in names}
        publish(file, lambda whole=whole: save(whole, metadata={"format": "pt"}))
        files |= dict.fromkeys(names, file)
    if groups[1:]:
        publish(INDEX, json.dumps({"metadata": {}, "weight_map": files}, indent=2).encode)


def _tensors(model: Any, taken: snapshot.Snapshot) -> dict[str, torch.Tensor]:
    found = {}
    for path, leaf in trees.leaves(trees.expand(taken.state[MODEL])):
        name = trees.dotted(path)
        if not isinstance(leaf.value, torch.Tensor):
            raise TypeError(f"safetensors cannot hold {name!r}, a {type(leaf.value).__name__}")
        found[parts.plain_name(model, name)] = leaf.value
    return found


def _group(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    names: list[str] = []
    total = 0
    for name, size in sizes.items():
        if names and total + size > _FILE_BYTES:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names
