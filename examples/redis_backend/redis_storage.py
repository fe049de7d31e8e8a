"""A DCP backend on Redis, and its adapter. Check it with:

dcp-conformance run redis_storage.py:backend
"""

import dataclasses
import io
import pickle
import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
import torch
from redis.backoff import ConstantBackoff
from redis.retry import Retry
from torch.distributed.checkpoint import StorageReader, StorageWriter
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from conformance import Backend


class Keys:
    """A checkpoint is one key for its metadata, and a hash for each rank's items of each save."""

    def __init__(self, name: str, host: str, port: int) -> None:
        self.name, self.host, self.port = name, host, port

    def reset(self, checkpoint_id: Any = None) -> None:
        self.name = str(checkpoint_id or self.name)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return "://" not in str(checkpoint_id)

    def client(self) -> redis.Redis:
        return redis.Redis(self.host, self.port, retry=Retry(ConstantBackoff(0.01), 2))


class RedisWriter(Keys, StorageWriter):
    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise NotImplementedError("One key describes all ranks, so a save needs collectives.")

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def write_data(self, plan: Any, planner: Any) -> Future:
        key, blobs, results = f"data:{uuid.uuid4().hex}:{self.name}", {}, []
        for field, item in enumerate(plan.items):
            data = planner.resolve_data(item)
            if isinstance(data, torch.Tensor):
                torch.save(data.detach().cpu().clone(), data := io.BytesIO())
            blobs[field] = data.getvalue()
            results.append(WriteResult(item.index, len(blobs[field]), (key, field)))
        if blobs:
            with self.client() as client:
                client.hset(key, mapping=blobs)
        (future := Future()).set_result(results)
        return future

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        """One SET commits. Only then does the data of the save before go."""
        places = {result.index: result.storage_data for rank in results for result in rank}
        described = pickle.dumps(dataclasses.replace(metadata, storage_data=places))
        with self.client() as client:
            before = client.set(f"metadata:{self.name}", described, get=True)
            # If the SET was retried, what it replaced is this very save.
            if stale := before and _hashes(pickle.loads(before).storage_data) - _hashes(places):
                client.delete(*stale)


def _hashes(places: dict[Any, tuple[str, int]]) -> set[str]:
    return {key for key, _ in places.values()}


class RedisReader(Keys, StorageReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self.client() as client:
            if (described := client.get(f"metadata:{self.name}")) is None:
                raise FileNotFoundError(f"There is no checkpoint named {self.name!r}.")
        return pickle.loads(described)

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        self.places = metadata.storage_data

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Future:
        with self.client() as client:
            for item in plan.items:
                if (blob := client.hget(*self.places[item.storage_index])) is None:
                    raise FileNotFoundError(f"The data of {item.storage_index.fqn!r} is gone.")
                if item.type == LoadItemType.BYTE_IO:
                    planner.load_bytes(item, io.BytesIO(blob))
                    continue
                tensor = torch.load(io.BytesIO(blob), weights_only=True)
                for dim, box in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                    tensor = tensor.narrow(dim, *box)
                (target := planner.resolve_tensor(item).detach()).copy_(tensor)
                planner.commit_tensor(item, target)
        (future := Future()).set_result(None)
        return future


@contextmanager
def redis_server() -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = ["redis-server", "--bind", host, "--port", str(port), "--save", ""]
    with subprocess.Popen(command) as server:
        try:
            redis.Redis(host, port, retry=Retry(ConstantBackoff(0.05), 600)).ping()
            yield host, port
        finally:
            server.kill()


backend = Backend(
    name="redis",
    medium="service",
    service=redis_server,
    writer=lambda at: RedisWriter(at.uri, at.host, at.port),
    reader=lambda at: RedisReader(at.uri, at.host, at.port),
    claims={"atomic-overwrite"},
)
