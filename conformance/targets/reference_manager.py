"""The reference CheckpointManager. It holds every guarantee."""

import functools
from typing import Any

from conformance.adapter import Location, Manager
from reference_impl import CheckpointManager, Config


def _open(at: Location, states: dict[str, Any], keep: int, **options: Any) -> CheckpointManager:
    config = Config(
        folder=at.uri, interval=1, keep_latest_k=keep, last_save_model_only=True, **options
    )
    return CheckpointManager(config, states)


def adapter(name: str, medium: str = "local", engine: str = "dcp") -> Manager:
    # `durable` is measured all the same, but a claim would need strace. Only files have a umask.
    unclaimed = {"durable"} if medium == "local" else {"durable", "respects-umask"}
    return Manager(
        name=name,
        medium=medium,
        open=functools.partial(_open, engine=engine),
        open_async=functools.partial(_open, engine=engine, async_mode="thread"),
        export=lambda manager, step: manager.save(step, last_step=True),
        step_name="step-{}".format,
        distributed=True,
        claims=set(Manager.guarantees) - unclaimed,
    )


local = adapter("reference-manager")
s3 = adapter("reference-manager-s3", medium="s3")
