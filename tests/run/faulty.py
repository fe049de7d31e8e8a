"""Faulty backends beside their adapters, in the ways that people write adapters."""

import functools

import torch
from torch.distributed.checkpoint.staging import AsyncStager

from conformance import Backend
from reference_impl import ReferenceReader, ReferenceWriter


class Altering:
    def __init__(self, planner, alter):
        self.planner, self.alter = planner, alter

    def resolve_data(self, item):
        return self.alter(self.planner.resolve_data(item))


class Rounding(ReferenceWriter):
    def __init__(self, path, *, lossy=False):
        super().__init__(path)
        self.lossy = lossy

    def write_data(self, plan, planner):
        return super().write_data(plan, Altering(planner, self.rounded))

    def rounded(self, data):
        return data.to(torch.float16).to(data.dtype) if self.lossy else data


class Scribbling(ReferenceWriter):
    def write_data(self, plan, planner):
        future = super().write_data(plan, planner)
        for item in plan.items:
            planner.resolve_data(item).detach().zero_()
        return future


class Rude(ReferenceWriter):
    def finish(self, metadata, results):
        raise OSError('"""\ncoding: utf-16\nimport os; os._exit(0) \\\r\x00\x1b[31m\udcff')


class Aliasing(ReferenceWriter, AsyncStager):
    def stage(self, state_dict):
        return dict(state_dict)

    def synchronize_staging(self):
        pass

    def close(self):
        pass


class Remembering(ReferenceReader):
    def read_metadata(self, *args, **kwargs):
        return remembered(self.checkpoint_id)


@functools.cache
def remembered(location):
    return ReferenceReader(location).read_metadata()


def pair(writer=ReferenceWriter, reader=ReferenceReader, **options):
    return Backend(
        name="faulty", writer=lambda at: writer(at.uri), reader=lambda at: reader(at.uri), **options
    )


def set_up_later(at):
    writer = Rounding(at.uri)
    writer.lossy = True
    return writer


class Opaque:
    def __call__(self, at):
        return Rounding(at.uri, lossy=True)


rounding = pair(functools.partial(Rounding, lossy=True))
rounding_on_s3 = pair(functools.partial(Rounding, lossy=True), medium="s3")
later = Backend(name="later", writer=set_up_later, reader=lambda at, r=ReferenceReader: r(str(at)))
opaque = Backend(name="opaque", writer=Opaque(), reader=lambda at: ReferenceReader(at.uri))
scribbling = pair(Scribbling)
rude = pair(Rude)
aliasing = pair(Aliasing)
remembering = pair(reader=Remembering)
stale = pair(known_failures={"protocol.reuse": "ACME-1"})
