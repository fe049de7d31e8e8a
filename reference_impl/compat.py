"""Everything that the package takes from torch's private names or that differs by release."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.tensor import DTensor


def stock_extent(file: str, offset: int, length: int) -> Any:
    """Where an item is stored, as the class that torch's FileSystemReader unpickles."""
    return _StorageInfo(file, offset, length)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, outside autograd and sharing the tensor's memory."""
    if isinstance(tensor, ShardedTensor):
        raise TypeError("the manager does not support ShardedTensor; use DTensor")
    return held_part(tensor).detach()


def held_part(tensor: torch.Tensor) -> torch.Tensor:
    """The very object that holds this rank's values."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def map_local(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A tensor that is sharded as `tensor` is, with `change` applied to this rank's part."""
    part = change(local_part(tensor))
    if not isinstance(tensor, DTensor):
        return part
    # DTensor.from_local would move the part back to the mesh's device.
    sharded = cast(DTensor, tensor.detach().to(part.dtype))
    sharded._local_tensor = part
    return sharded


def hugging_face_reader() -> Any:
    if not hasattr(dcp, "HuggingFaceStorageReader"):
        raise ValueError(f"initial_load_in_hf needs torch 2.8 or later, not {torch.__version__}")
    return dcp.HuggingFaceStorageReader
