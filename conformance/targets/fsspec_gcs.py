"""torch's FsspecWriter and FsspecReader on Google Cloud Storage: gcsfs, on an emulator."""

import json
import os
from typing import Any

# Before gcsfs is imported: no metadata server, no telemetry, and no gRPC beside the relay.
os.environ.update(
    NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
)

import fsspec
import gcsfs
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from conformance.adapter import Backend, Location
from conformance.targets.gcs_emulator import BUCKET, emulator
from conformance.targets.programs import relay


def options(at: Location) -> dict[str, Any]:
    return {"endpoint_url": f"http://{at.host}:{at.port}", "token": "anon", "project": "test"}


def url(at: Location) -> str:
    return f"gs://{BUCKET}/{at.uri}"


# `reset()` forgets a writer's options, and the defaults would lead to the real service.
fsspec.config.conf["gs"] = options(relay())
os.environ["FSSPEC_GS"] = json.dumps(options(relay()))  # for a process that is spawned

backend = Backend(
    name="fsspec-gcs",
    medium="service",
    service=emulator,
    writer=lambda at: FsspecWriter(url(at), sync_files=False, **options(at)),
    reader=lambda at: FsspecReader(url(at), **options(at)),
    checkpoint_id=url,
    filesystem=lambda at: (gcsfs.GCSFileSystem(**options(at)), url(at)),
)
