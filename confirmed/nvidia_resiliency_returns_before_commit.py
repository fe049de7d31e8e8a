"""Only the coordinator waits for the commit. On other ranks a save ends while the checkpoint does
not exist yet, and also if it never will.
"""

import functools
import multiprocessing
import os
import queue
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async
from nvidia_resiliency_ext.checkpointing.async_ckpt import state_dict_saver as saver

TARGETS = ["nvidia-resiliency-ext"]
CHECKS = [
    "distributed.per-rank-state",
    "distributed.replicated",
    "distributed.shards",
    "distributed.visible-at-once",
    "distributed.mesh",
    "distributed.idle-rank",
    "distributed.other-placement",
    "distributed.overwrite",
    "distributed.load-error-reaches-all",
    "crash.failed-write-is-reported",
]

torch.cuda.synchronize = lambda: None  # it asks for a GPU even if all tensors are on the CPU
filesystem_async._results_queue = queue.Queue()  # spares a helper process


def train(rank: int, folder: str, returned: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    writer = filesystem_async.FileSystemWriterAsync(f"{folder}/step")
    writer.finish = lambda *_: returned.wait(20)  # a commit that is slow, and comes to nothing
    planned = saver.save_state_dict_async_plan({f"w{rank}": torch.ones(4)}, writer)
    write, preload, arguments = writer.get_save_function_and_args()
    finalize = functools.partial(saver.save_state_dict_async_finalize, *planned)
    core.AsyncRequest(write, arguments, [finalize], preload_fn=preload).execute_sync()
    returned.set()


if __name__ == "__main__":
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        returned = forks.Event()
        ranks = [forks.Process(target=train, args=(n, folder, returned)) for n in range(2)]
        for rank in ranks:
            rank.start()
        early = returned.wait(15)
        for rank in ranks:
            rank.join(30)
            rank.kill()
    assert not early, "FAULT: the save returned on rank 1 while rank 0 had not committed"
