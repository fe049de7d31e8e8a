"""How a backend uses keys, ranges, parts and listings."""

import os
from dataclasses import replace

import torch

from conformance.checks.protocol.locations import ODD_NAMES, save_or_keep, stay_apart
from conformance.checks.protocol.planners import must_load_in_tiles
from conformance.checks.registry import check
from conformance.checks.roundtrip.contents import MIB, round_trips
from conformance.findings import after, require
from conformance.results import Basis, Outcome
from conformance.rigs.local.folder import Folder
from conformance.rigs.s3.backoff import shorten_sleeps
from conformance.rigs.snapshots import files
from conformance.rigs.subject import Subject
from conformance.states import recipes
from conformance.states.comparison import poisoned
from conformance.states.generations import generation, other_layout
from conformance.states.tensors import values

_PAGE_SIZE = 5


@check(
    "s3.multipart-sizes",
    basis=Basis.NO_DATA_LOSS,
    likely="A part is under 5 MiB, the last part is dropped, or parts are put in the wrong order.",
    medium="s3",
)
def multipart_sizes(subject: Subject) -> None:
    """Objects on both sides of the usual multipart thresholds load whole."""
    default = [5 * MIB - 4096, 5 * MIB, 5 * MIB + 1, 8 * MIB - 4096, 8 * MIB, 8 * MIB + 1, 10 * MIB]
    sizes = subject.by_profile([5 * MIB + 1, 10 * MIB], default, [*default, 15 * MIB, 101 * MIB])
    round_trips(subject, (recipes.recipe(recipes.noise(torch.uint8, [n], 0)) for n in sizes))


@check(
    "s3.ranged-reads",
    basis=Basis.RELIED_ON,
    likely="A Range header's end is inclusive, or a range is counted from the wrong start.",
    medium="s3",
)
def ranged_reads(subject: Subject) -> None:
    """Single items, and boxes inside them, load from anywhere in a large checkpoint."""
    shapes = [(3, 3), (1200, 1024), (3, 4), (1100, 1024), (5, 3)]
    state = {f"w{seed}": values(shape, seed) for seed, shape in enumerate(shapes)}
    at = subject.location()
    subject.save(state, at)
    for keys in (["w4"], ["w2"], ["w4", "w0"], ["w3"]):
        with after(f"Loading only {keys}:"):
            subject.must_load({key: state[key] for key in keys}, at)
        subject.trial(tuple(keys))
    must_load_in_tiles(subject, {key: state[key] for key in ("w1", "w2")}, at, together=False)


@check(
    "s3.listing-pages",
    basis=Basis.NO_DATA_LOSS,
    likely="Only the first page of a listing is read. Follow the continuation token.",
    medium="s3",
)
def listing_pages(subject: Subject) -> None:
    """A checkpoint with more keys than one listing page saves, loads and is replaced whole.

    The proxy makes the server's pages short, which S3 is free to do.
    """
    subject.wire.set_page_size(_PAGE_SIZE)
    with after(f"Listings had {_PAGE_SIZE} keys a page."):
        state = generation(1, items=3 * _PAGE_SIZE + 1, size=8)
        at = subject.round_trip(state)
        subject.trial("save")
        holds = save_or_keep(subject, other_layout(2), at, state)
        assert holds is not None
        subject.must_load(holds, at)
        subject.must_list(holds, at)
        subject.trial("overwrite")


@check(
    "s3.prefix-isolation",
    basis=Basis.NO_DATA_LOSS,
    likely="A listing or a deletion uses the location as a prefix without a closing slash.",
    medium="s3",
)
def prefix_isolation(subject: Subject) -> None:
    """`step-1` and `step-10` stay apart, whichever is saved first."""
    for names in (("step-1", "step-10"), ("step-10", "step-1")):
        folder = stay_apart(subject, names, may_refuse=False)
        for name in names:
            subject.must_list(generation(0, items=2), folder / name)


@check(
    "s3.trailing-slash",
    basis=Basis.NO_DATA_LOSS,
    likely="A slash is added to a location that has one. S3 does not fold `//`.",
    medium="s3",
)
def trailing_slash(subject: Subject) -> None:
    """A location with a trailing slash is refused at save, or is the same as the one without."""
    state, at = generation(1), subject.location()
    if subject.try_save(state, at / "") is None:
        for form, source in (("with", at / ""), ("without", at)):
            with after(f"Saved with a trailing slash, and loaded {form} it:"):
                subject.must_load(state, source)
    subject.trial("saved with")
    with after("Saved without a trailing slash, and loaded with one:"):
        subject.loads_or_raises(state, subject.round_trip(state) / "")
    subject.trial("loaded with")


@check(
    "s3.odd-names",
    basis=Basis.NO_DATA_LOSS,
    likely="The location is treated as a glob, or is parsed or quoted as a URL.",
    medium="s3",
)
def odd_names(subject: Subject) -> None:
    """Names with spaces, unicode, URL or glob characters are refused or work, and never collide."""
    shorten_sleeps()
    for names in ODD_NAMES:
        stay_apart(subject, names, may_refuse=True)


@check(
    "s3.missing-bucket",
    basis=Basis.NO_DATA_LOSS,
    likely="An error from S3 is swallowed, or is retried without end.",
    medium="s3",
)
def missing_bucket(subject: Subject) -> None:
    """A save to a bucket that does not exist raises in time, and so does a load."""
    shorten_sleeps()
    at = subject.location()
    nowhere = replace(at, uri=f"s3://dcp-conformance-no-such-bucket/{at.prefix}")
    error = subject.try_save(generation(1), nowhere)
    require(error is not None, "The save to a missing bucket returned.", Outcome.UNLOADABLE)
    subject.trial("save")
    error = subject.try_load(poisoned(generation(1)), nowhere)
    require(error is not None, "The load from a missing bucket returned.", Outcome.WRONG_DATA)
    subject.trial("load")


@check(
    "s3.stays-in-location",
    basis=Basis.NO_DATA_LOSS,
    likely="A key is built from the parent or the bucket's root, or the URL is used as a path.",
    medium="s3",
)
def stays_in_location(subject: Subject) -> None:
    """A save writes nothing outside its location, and leaves nothing on local disk in its place."""
    at, state = subject.location(), generation(1)
    os.makedirs(here := subject.private_path())

    def save_twice() -> None:
        os.chdir(here)
        subject.save(state, at)
        subject.try_save(state, at)

    with subject.wire.watching(at) as traffic:
        subject.elsewhere(save_twice)
    for request in traffic.requests:
        for key in request.keys if request.writes and request.operation != "CreateBucket" else ():
            parent = key.endswith("/") and at.prefix.startswith(key)  # a marker for a folder
            inside = request.bucket == at.bucket and f"{key}/".startswith(f"{at.prefix}/")
            story = f"The save sent {request.operation} for {key!r}, outside {at.prefix!r}."
            require(inside or parent, story)
    subject.trial("requests")
    left = Folder(here).snapshot()
    strays = [*files(left), *(name for name in left if name.startswith("s3:"))]
    require(not strays, f"The save left {strays[:3]} in the current folder.")
    subject.place.forget()
    with after("The saver's temporary folder was emptied, as if on another host."):
        subject.must_load(state, at)
    subject.trial("local disk")
