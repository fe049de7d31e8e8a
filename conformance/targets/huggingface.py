"""torch's Hugging Face pair, which stores safetensors files."""

import safetensors.torch  # noqa: F401  (so that its absence is reported before any check)
from torch.distributed.checkpoint import HuggingFaceStorageReader, HuggingFaceStorageWriter

from conformance.adapter import Backend
from conformance.targets.importing import Factory

backend = Backend(
    name="huggingface",
    writer=Factory(HuggingFaceStorageWriter, {"save_distributed": True}),
    reader=Factory(HuggingFaceStorageReader),
)
