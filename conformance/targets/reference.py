"""The reference backend. It claims every guarantee that its medium can show."""

from dataclasses import replace

from conformance.adapter import Backend
from reference_impl import ReferenceReader, ReferenceWriter
from reference_impl.writer import PlainWriter

_ANYWHERE = {
    "atomic-overwrite",
    "detects-corruption",
    "uncoordinated-saves",
    "bounded-memory",
    "relocatable",
    "result-per-item",
    "keeps-other-files",
    "device-safe",
}

# `durable` and `power-safe` are not claimed: a claim would make the verdict depend on strace.
local = Backend(
    name="reference",
    writer=lambda at: ReferenceWriter(at.uri),
    reader=lambda at: ReferenceReader(at.uri),
    claims={*_ANYWHERE, "respects-umask"},
)
s3 = Backend(
    name="reference-s3",
    medium="s3",
    writer=lambda at: ReferenceWriter(at.uri),
    reader=lambda at: ReferenceReader(at.uri),
    claims={*_ANYWHERE, "durable", "retries-transient-errors", "leaves-no-uploads"},
)
# What a failure is compared with. It leaves staging to torch, and so shows torch's faults.
control = replace(local, name="control", writer=lambda at: PlainWriter(at.uri))
