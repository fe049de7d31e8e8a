"""torch's FsspecWriter and FsspecReader on Azure Blob Storage: adlfs, on Azurite."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path
from typing import Any

import adlfs
import azure.core.rest._aiohttp  # noqa: F401  once here, and not at each job's first request
from azure.core.pipeline.transport import AioHttpTransport
from azure.storage.blob import BlobServiceClient
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from conformance.adapter import Backend, Location
from conformance.targets.programs import HOST, listening, relay

CONTAINER = "dcp-conformance"
_ACCOUNT, _KEY = "dcpconformance", "ZGNwLWNvbmZvcm1hbmNl"
_LOOKUP = Path(__file__).with_name("azurite_lookup.cjs")


@contextmanager
def azurite() -> Iterator[tuple[str, int]]:
    if not shutil.which("azurite-blob"):
        raise FileNotFoundError("azurite-blob is not on PATH. `npm install -g azurite` has it.")
    words = ["env", f"AZURITE_ACCOUNTS={_ACCOUNT}:{_KEY}", f'NODE_OPTIONS=--require "{_LOOKUP}"']
    words += ["azurite-blob", "--blobHost", HOST]
    words += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with listening(lambda port: [*words, "--blobPort", str(port)]) as (host, port):
        direct = options(Location("", host=host, port=port))["connection_string"]
        BlobServiceClient.from_connection_string(direct).create_container(CONTAINER)
        yield host, port


def options(at: Location) -> dict[str, Any]:
    account = f"DefaultEndpointsProtocol=http;AccountName={_ACCOUNT};AccountKey={_KEY}"
    return {"connection_string": f"{account};BlobEndpoint=http://{at.host}:{at.port}/{_ACCOUNT};"}


def url(at: Location) -> str:
    return f"abfs://{CONTAINER}/{at.uri}"


# `reset()` forgets a writer's options, so the defaults must lead to the same place.
os.environ["AZURE_STORAGE_CONNECTION_STRING"] = options(relay())["connection_string"]
# Loopback needs no proxy and no .netrc, and looking for them is a quarter of each request's cost.
# adlfs has no way to pass this option on.
AioHttpTransport.__init__ = partialmethod(AioHttpTransport.__init__, use_env_settings=False)

backend = Backend(
    name="fsspec-azure",
    medium="service",
    service=azurite,
    writer=lambda at: FsspecWriter(url(at), sync_files=False, **options(at)),
    reader=lambda at: FsspecReader(url(at), **options(at)),
    checkpoint_id=url,
    filesystem=lambda at: (adlfs.AzureBlobFileSystem(**options(at)), url(at)),
)
