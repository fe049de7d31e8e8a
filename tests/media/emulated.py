"""The reference manager on the GCS and Azure emulators."""

from conformance import Manager
from conformance.targets import fsspec_azure, fsspec_gcs
from reference_impl import CheckpointManager, Config, FsspecStorage


def manager_on(target):
    def build(at, states, keep):
        config = Config(folder=target.url(at), interval=1, keep_latest_k=keep)
        return CheckpointManager(config, states, storage=FsspecStorage(**target.options(at)))

    return Manager(
        name=f"reference-manager on {target.backend.name}",
        medium="service",
        service=target.backend.service,
        filesystem=target.backend.filesystem,
        open=build,
    )


gcs, azure = manager_on(fsspec_gcs), manager_on(fsspec_azure)
