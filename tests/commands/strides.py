"""A writer that takes a tensor's memory for its values."""

import torch

from conformance import Backend
from reference_impl import ReferenceReader, ReferenceWriter
from tests.run.faulty import Altering


def as_stored(data):
    if not isinstance(data, torch.Tensor) or 0 in data.stride():
        return data
    return data.as_strided((data.numel(),), (1,)).view(data.shape)


class Writer(ReferenceWriter):
    def write_data(self, plan, planner):
        return super().write_data(plan, Altering(planner, as_stored))


backend = Backend(name="strides", writer=Writer, reader=ReferenceReader)
