"""A flipped bit in a tensor loads without an error."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from azure.storage.blob import BlobServiceClient
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["fsspec-azure"]
CHECKS = ["crash.corruption-is-detected"]
URL = "abfs://bucket/run"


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
    saved, loaded = torch.arange(1000.0), torch.zeros(1000)
    with azurite():
        dcp.save({"weight": saved}, storage_writer=FsspecWriter(URL, sync_files=False))
        fs = fsspec.filesystem("abfs")
        data = bytearray(fs.cat_file(f"{URL}/__0_0.distcp"))
        data[data.index(saved.numpy().tobytes()) + 2000] ^= 1
        fs.pipe_file(f"{URL}/__0_0.distcp", bytes(data))
        try:
            dcp.load({"weight": loaded}, storage_reader=FsspecReader(URL))
        except dcp.CheckpointException:
            sys.exit()  # an error is the right answer
    assert torch.equal(loaded, saved), f"FAULT: 500.0 loaded as {loaded[500]}, with no error"
