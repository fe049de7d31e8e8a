"""A file for each item, overwritten in place by a thread pool. The writer stages for itself."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.distributed.checkpoint.staging import AsyncStager
from torch.futures import Future

from conformance import Backend

from . import common


def in_background(function, items, collect=list):
    future = Future()

    def drive():
        try:
            # Leaving the pool waits for it, so no write outlives a failed save.
            with ThreadPoolExecutor(3) as pool:
                results = list(pool.map(function, items))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(collect(results))

    threading.Thread(target=drive).start()
    return future


def snapshot(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        # A shallow copy keeps the type and attributes of a subclass.
        staged = copy.copy(value)
        for key, child in value.items():
            staged[key] = snapshot(child)
        return staged
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return copy.deepcopy(value)


class PooledWriter(common.Writer, AsyncStager):
    _synchronize_after_execute = False

    def stage(self, state_dict):
        return snapshot(state_dict)

    def synchronize_staging(self):
        pass

    def close(self):
        pass

    def prepare_global_plan(self, plans):
        Path(self.path).mkdir(parents=True, exist_ok=True)
        # File names are reused, so the old manifest must go before any rank writes.
        Path(self.path, "manifest").unlink(missing_ok=True)
        return super().prepare_global_plan(plans)

    def write_data(self, plan, planner):
        planner_lock = threading.Lock()

        def write(numbered):
            number, item = numbered
            with planner_lock:
                data = self.encode(planner.resolve_data(item))
            name = f"{plan.storage_data}-{number}.item"
            self.write_file(name, data)
            return self.result(item, name, data)

        return in_background(write, enumerate(plan.items))

    def write_file(self, name, data):
        Path(self.path, name).write_bytes(data)

    def publish(self, manifest):
        self.write_file("manifest.draft", manifest)
        Path(self.path, "manifest.draft").replace(Path(self.path, "manifest"))


class PooledReader(common.Reader):
    def manifest(self, rank):
        return Path(self.path, "manifest").read_bytes()

    def fetch(self, blob):
        return Path(self.path, blob.address).read_bytes()

    def read_data(self, plan, planner):
        planner_lock = threading.Lock()

        def read(item):
            data = self.verified(item)
            with planner_lock:
                self.deliver(item, data, planner)

        return in_background(read, plan.items, collect=lambda _: None)


backend = Backend(
    name="pooled",
    writer=lambda at: PooledWriter(str(at)),
    reader=lambda at: PooledReader(str(at)),
)
