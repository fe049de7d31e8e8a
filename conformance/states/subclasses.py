"""A tensor subclass of the kind that quantization libraries use."""

from typing import Any, ClassVar

import torch

_aten = torch.ops.aten


class Quantized(torch.Tensor):
    """Integers and a step that act as floats. Like torchao's, it supports few operators."""

    copying: ClassVar[tuple[Any, ...]] = (_aten.clone.default, _aten._to_copy.default)

    def __new__(cls, levels: torch.Tensor, step: torch.Tensor) -> "Quantized":
        made: Quantized = cls._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)
        return made

    def __init__(self, levels: torch.Tensor, step: torch.Tensor) -> None:
        self.levels, self.step = levels, step

    @classmethod
    def full(cls, value: int) -> "Quantized":
        return cls(torch.full((2, 3), value, dtype=torch.int8), torch.tensor(value / 4))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Quantized({self.levels.tolist()}, {self.step.tolist()})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if operator is _aten.detach.default:
            return cls(first.levels, first.step)
        if operator in cls.copying:
            return cls(first.levels.clone(), first.step.clone())
        if operator is _aten.is_pinned.default:
            return False
        if operator is _aten.copy_.default and type(first) is type(args[1]):
            first.levels.copy_(args[1].levels)
            first.step.copy_(args[1].step)
            return first
        raise NotImplementedError(f"Quantized, a tensor subclass, does not support {operator}")
