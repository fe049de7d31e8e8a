"""An overwrite that stops before `finish` leaves new data under the old metadata, and tensors load
under each other's names.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
from collections.abc import Iterator

import torch
import torch.distributed.checkpoint as dcp
from azure.storage.blob import BlobServiceClient
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

TARGETS = ["fsspec-azure"]
CHECKS = ["crash.overwrite-is-atomic", "crash.failed-overwrite-keeps-old"]
URL = "abfs://bucket/run"
OLD, NEW = {"a": 1.0, "b": 2.0}, {"b": 20.0, "a": 10.0}


def tensors(values: dict[str, float]) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(value) for key, value in values.items()}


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


def save_twice() -> None:
    dcp.save(tensors(OLD), storage_writer=FsspecWriter(URL, sync_files=False))
    writer = FsspecWriter(URL, sync_files=False)
    writer.finish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    dcp.save(tensors(NEW), storage_writer=writer)


if __name__ == "__main__":
    with azurite():
        job = multiprocessing.get_context("fork").Process(target=save_twice)
        job.start()
        job.join(60)
        job.kill()
        assert job.exitcode == -signal.SIGKILL, "the job did not get as far as the kill"
        dcp.load(state := tensors({"a": 0.0, "b": 0.0}), storage_reader=FsspecReader(URL))
    loaded = {key: tensor.item() for key, tensor in state.items()}
    assert loaded in (OLD, NEW), f"FAULT: {NEW} was saved over {OLD}, and {loaded} loaded"
