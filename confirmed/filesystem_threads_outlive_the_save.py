"""If the calling thread fails, the save raises while its workers go on. They then write into the
files of a retry that has returned.
"""

import tempfile
import threading
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

TARGETS = ["filesystem-threads"]
CHECKS = ["crash.retry-survives-cleanup"]

worker_has_its_file, retry_is_done = threading.Event(), threading.Event()


class SlowWorker(dcp.DefaultSavePlanner):
    def resolve_data(self, item: dcp.WriteItem) -> Any:
        if threading.current_thread() is threading.main_thread():
            worker_has_its_file.wait(10)
            raise OSError("a passing error")
        worker_has_its_file.set()
        retry_is_done.wait(10)
        return super().resolve_data(item)


def save(value: float, folder: str, planner: dcp.SavePlanner | None = None) -> None:
    state = {"a": torch.full([8], value), "b": torch.full([8], value)}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=2), planner=planner)


if __name__ == "__main__":
    loaded, threads_before = {"a": torch.zeros(8), "b": torch.zeros(8)}, set(threading.enumerate())
    with tempfile.TemporaryDirectory() as folder:
        try:
            save(1.0, folder, SlowWorker())
        except dcp.CheckpointException:
            save(2.0, folder)
        retry_is_done.set()
        for thread in set(threading.enumerate()) - threads_before:
            thread.join(10)
        dcp.load(loaded, checkpoint_id=folder)
    values = sorted(tensor[0].item() for tensor in loaded.values())
    assert values == [2.0, 2.0], f"FAULT: the retry saved 2.0 twice, and {values} was loaded"
