"""An error on a worker thread is lost. The save returns and commits, and the load raises."""

import resource
import sys
import tempfile
import threading
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

TARGETS = ["filesystem-threads"]
CHECKS = [
    "async.failure-reaches-future",
    "async.process-failure-reaches-future",
    "distributed.save-error-reaches-all",
    "crash.failed-write-is-reported",
    "crash.large-saves-are-safe",
    "protocol.any-history-loads",
]


class WorkerGoesFirst(dcp.DefaultSavePlanner):
    """Holds the calling thread until the worker has met the size limit, and then lifts it."""

    def resolve_data(self, item: dcp.WriteItem) -> Any:
        if threading.current_thread() is threading.main_thread():
            for thread in set(threading.enumerate()) - threads_before:
                thread.join(10)
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return super().resolve_data(item)


if __name__ == "__main__":
    state, threads_before = (
        {"a": torch.ones(2**20), "b": torch.ones(2**20)},
        set(threading.enumerate()),
    )
    with tempfile.TemporaryDirectory() as folder:
        writer = dcp.FileSystemWriter(folder, thread_count=2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        try:
            dcp.save(state, storage_writer=writer, planner=WorkerGoesFirst())
        except dcp.CheckpointException:
            sys.exit()  # an error is the right answer
        error = None
        try:
            dcp.load(state, checkpoint_id=folder)
        except dcp.CheckpointException as failure:
            error = failure.failures[0][0]
    assert error is None, f"FAULT: the save returned, and the load raised {error!r}"
