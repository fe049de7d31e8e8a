"""Megatron-Core's asynchronous writer, driven as its `torch_dist` strategy drives it.

A save plans and prepares, and then runs its request: at once, or on the persistent worker.
"""

import functools
import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async
from megatron.core.dist_checkpointing.strategies import state_dict_saver as saver
from torch.distributed.checkpoint import FileSystemReader

from conformance.adapter import Backend
from conformance.process import patches

patches.stand_in_for_cuda()
_users: list[object] = []


@contextmanager
def _process_group() -> Iterator[None]:
    """Megatron always has one. A process that has none gets one of its own for a while."""
    if dist.is_initialized() and not _users:
        yield
        return
    if not _users:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            dist.destroy_process_group()


@functools.cache
def _calls() -> Any:
    """The results' manager is forked, since a spawned one would import torch in each trial."""
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    return async_utils.AsyncCallsQueue(persistent=True)


def _request(state: dict[str, Any], writer: Any, planner: Any) -> Any:
    _calls()
    state = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}
    planned = saver.save_state_dict_async_plan(state, writer, planner=planner)[0]
    write, preload, arguments = writer.get_save_function_and_args()
    finalize = functools.partial(saver.save_state_dict_async_finalize, *planned)
    return async_utils.AsyncRequest(write, arguments, [finalize], preload_fn=preload)


def save(state: dict[str, Any], storage_writer: Any, planner: Any = None) -> None:
    with _process_group():
        _request(state, storage_writer, planner).execute_sync()


class AsyncSave:
    """A training loop polls for the end of its saves, and finalizes them."""

    def __init__(self, state: dict[str, Any], storage_writer: Any, planner: Any = None) -> None:
        with ExitStack() as stack:
            stack.enter_context(_process_group())
            _calls().schedule_async_request(_request(state, storage_writer, planner))
            self._group = stack.pop_all()

    def done(self) -> bool:
        _calls().maybe_finalize_async_calls()
        return not _calls().get_num_unfinalized_calls()

    def result(self) -> None:
        with self._group:
            _calls().maybe_finalize_async_calls(blocking=True)


backend = Backend(
    name="megatron",
    writer=lambda at: filesystem_async.FileSystemWriterAsync(at.uri, thread_count=2),
    reader=lambda at: FileSystemReader(at.uri),
    save=save,
    async_save=AsyncSave,
)
