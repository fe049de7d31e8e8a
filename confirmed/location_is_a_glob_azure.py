"""The location is taken for a glob: saving twice to `run?` destroys `run1`."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp
from azure.storage.blob import BlobServiceClient
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

TARGETS = ["fsspec-azure"]
CHECKS = ["protocol.odd-locations"]
URL = "abfs://bucket"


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


if __name__ == "__main__":
    with azurite():
        for name, value in ("run1", 1.0), ("run?", 2.0), ("run?", 3.0):
            writer = FsspecWriter(f"{URL}/{name}", sync_files=False)
            with contextlib.suppress(dcp.CheckpointException):  # it may refuse the name
                dcp.save({"weight": torch.tensor(value)}, storage_writer=writer)
        left = writer.fs.fs.find(f"{URL}/run1")
    assert "bucket/run1/.metadata" in left, f"FAULT: saves to run? left only {left} of run1"
