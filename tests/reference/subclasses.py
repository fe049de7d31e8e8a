"""Tensor subclasses of the two kinds that libraries use."""

import torch

from conformance.states import subclasses


class Quantized(subclasses.Quantized):
    """It cannot even be cloned."""

    copying = ()


class Labelled(torch.Tensor):
    """An ordinary tensor with an attribute."""


quantized = Quantized.full


def labelled(value):
    made = torch.full((2,), float(value)).as_subclass(Labelled)
    made.label = f"label {value}"
    return made
