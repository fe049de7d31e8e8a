"""`DefaultStager` drops the conjugate bit, so `async_save` stores a conjugated view with the wrong
sign.
"""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

TARGETS = ["torch"]
CHECKS = ["async.conjugate-views"]

if __name__ == "__main__":
    saved, loaded = torch.tensor([1 + 2j]).conj(), torch.tensor([0j])
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        stager = DefaultStager(options)
        dcp.async_save({"z": saved}, checkpoint_id=folder, async_stager=stager).result(60)
        stager.close()
        dcp.load({"z": loaded}, checkpoint_id=folder)
    assert torch.equal(loaded, saved), f"FAULT: {saved.item()} loaded as {loaded.item()}"
