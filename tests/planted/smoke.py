"""Mistakes that break the plainest use."""

from conformance import Manager, Storage
from reference_impl import CheckpointManager, Config, ReferenceReader
from tests.planted import breaks, plant


@breaks("roundtrip.smoke-test", "unloadable", "AttributeError.*'prefix'")
class MisspeltAttribute(ReferenceReader):
    def __init__(self, path):
        super().__init__(path)
        self.prefx = ""

    def read_metadata(self, *args, **kwargs):
        return super().read_metadata(*args, **kwargs) if not self.prefix else None


default_interval = Manager(
    name="default interval",
    open=lambda at, states, keep: CheckpointManager(Config(folder=at.uri, interval=500), states),
    save=lambda manager, step: step % 500 or manager.save(step),
)
plant("manager.smoke-test", "wrong-data", "loaded nothing", "default_interval")


def text_mode(at):
    from torch_checkpointing.storage.filesystem import (
        LocalFileSystemStorage,
        LocalFileSystemStorageConfig,
    )

    class Decoding(LocalFileSystemStorage):
        def read(self, path, *args, **kwargs):
            return path.read_text(errors="replace").encode()

    class DecodingConfig(LocalFileSystemStorageConfig):
        def create_storage(self):
            return Decoding(self)

    return DecodingConfig(use_direct_io=False)


decoding = Storage(name="decoding", config=text_mode)
plant("storage.smoke-test", "wrong-data", "which differ from byte", "decoding")
