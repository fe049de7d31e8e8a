"""If one request fails while the metadata is renamed, the save deletes it and returns.

adlfs's `isfile` answers False on any error, so fsspec takes `.metadata.tmp` for a folder, copies
nothing, and then removes it.
"""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from azure.core.exceptions import ServiceResponseError
from azure.core.pipeline.transport import AioHttpTransport
from azure.storage.blob import BlobServiceClient
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

TARGETS = ["fsspec-azure"]
CHECKS = ["crash.failed-write-is-reported"]
ATTEMPTS = 4  # of each request, by the SDK's default


@contextlib.contextmanager
def azurite() -> Iterator[None]:
    command = "timeout 120 azurite-blob --blobHost 127.0.0.1 --blobPort 0 --silent"
    command += " --inMemoryPersistence --disableTelemetry --skipApiVersionCheck"
    os.environ["AZURITE_ACCOUNTS"] = "account:a2V5"
    with subprocess.Popen(command.split(), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "listens on" in line).split()[-1]
            account = f"AccountName=account;AccountKey=a2V5;BlobEndpoint={url}/account"
            os.environ["AZURE_STORAGE_CONNECTION_STRING"] = account
            BlobServiceClient.from_connection_string(account).create_container("bucket")
            yield
        finally:
            server.terminate()


def save(url: str, first_failure: int) -> None:
    """One of the requests for the temporary file's properties fails, retries and all."""
    send, sleep, seen = AioHttpTransport.send, asyncio.sleep, []

    async def unreliable(transport: Any, request: Any, **options: Any) -> Any:
        if request.method == "HEAD" and ".metadata.tmp" in request.url:
            seen.append(request)
            if first_failure <= len(seen) < first_failure + ATTEMPTS:
                raise ServiceResponseError("Connection reset by peer")
        return await send(transport, request, **options)

    hurried = patch("asyncio.sleep", lambda delay, result=None: sleep(0, result))
    with hurried, patch.object(AioHttpTransport, "send", unreliable):
        dcp.save({"weight": torch.ones(2)}, storage_writer=FsspecWriter(url, sync_files=False))


if __name__ == "__main__":
    with azurite():
        for number in range(1, 8):
            with contextlib.suppress(dcp.CheckpointException):  # an error is the right answer
                save(url := f"abfs://bucket/run{number}", number)
                left = fsspec.filesystem("abfs").ls(url, refresh=True)
                committed = any(name.endswith("/.metadata") for name in left)
                assert committed, f"FAULT: the save returned, and left only {left}"
