"""What differs between torch releases."""

import inspect
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging, state_dict_saver

COMPILER = "torch._dynamo"  # imported by any optimizer, and by any operation on a DTensor

HAS_UNCOORDINATED_SAVES = "use_collectives" in inspect.signature(dcp.save).parameters
HAS_NO_DIST = "no_dist" in inspect.signature(dcp.save).parameters
HAS_PROCESS_MODE = hasattr(state_dict_saver, "AsyncCheckpointerType")
HAS_STAGING_FUTURE = hasattr(state_dict_saver, "AsyncSaveResponse")

ALIASING_REPORT = (
    "torch 2.6 has this fault in its own staging of CPU tensors"
    " (https://github.com/pytorch/pytorch/issues/144657); 2.7.1 and later releases are right."
)
CONJUGATE_REPORT = (
    "torch's DefaultStager drops the conjugate bit, in 2.13.0 and 2.16.0 alike. No public report"
    " or fixed release is known."
)
DEAD_DAEMON_REPORT = (
    "In torch 2.7 and 2.8 a failed save ends the background process, so the next save hangs or"
    " raises. 2.9.1 and later releases are right."
)


def process_mode() -> dict[str, Any]:
    """The arguments of async_save that move the save to a background process."""
    return {"async_checkpointer_type": state_dict_saver.AsyncCheckpointerType.PROCESS}


def background_stager() -> Any:
    """torch's stager that works on a thread, and so gives a future of its own."""
    return staging.DefaultStager(staging.StagingOptions(False, False, True, False))
