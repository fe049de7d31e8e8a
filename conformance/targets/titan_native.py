"""torchtitan's manager on torch_checkpointing. It always saves in a background process."""

from importlib import metadata

from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from conformance.targets.titan import adapter

if metadata.version("torchtitan").startswith("0.3."):
    raise ImportError("torchtitan 0.3 has this manager, but its save and load are not implemented")

from torchtitan.components.checkpointer.torch_checkpointing import TorchCheckpointingManager

# Not `distributed`: torch_checkpointing gathers the metadata of several ranks through CUDA.
# Direct I/O is off, since it fails on most file systems; `native-local` reports that.
manager = adapter(
    "torchtitan-native",
    TorchCheckpointingManager,
    storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
)
