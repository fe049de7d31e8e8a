"""Targets that test the harness itself, not a check."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from conformance import Backend
from reference_impl import ReferenceReader, ReferenceWriter


def backend(writer=ReferenceWriter, **options):
    return Backend(name="subject", writer=writer, reader=ReferenceReader, **options)


def doing(misdeed):
    class Writer(ReferenceWriter):
        def finish(self, metadata, results):
            misdeed()
            super().finish(metadata, results)

    return backend(Writer)


def flood():
    while True:
        os.write(1, b"noise\n" * 10_000)


def eat():
    meals = []
    while True:
        meals.append(torch.ones(64 << 20, dtype=torch.uint8))


def detach():
    """Leaves a daemon in a session of its own, and names it in the folder $DAEMONS."""
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(os.environ["DAEMONS"], f"daemon-{daemon.pid}").touch()


hangs = doing(lambda: time.sleep(600))
segfaults = doing(lambda: ctypes.string_at(0))
exits = doing(lambda: os._exit(0))
raises_system_exit = doing(sys.exit)
floods = doing(flood)
eats_memory = doing(eat)
forks = doing(lambda: os.fork() or os._exit(0))
detaches_and_hangs = doing(lambda: (detach(), time.sleep(600)))


class RefusesValues(ReferenceWriter):
    def prepare_local_plan(self, plan):
        if any(item.tensor_data is None for item in plan.items):
            raise TypeError("tensors only")
        return plan


class DropsValues(ReferenceWriter):
    def prepare_local_plan(self, plan):
        plan.items[:] = [item for item in plan.items if item.tensor_data]
        return plan


refuses_values = backend(RefusesValues)
drops_values = backend(DropsValues, limits={"non-tensor-values"})
ignores_s3 = Backend(
    name="ignores-s3",
    medium="s3",
    writer=lambda at: ReferenceWriter(Path(os.environ["TMPDIR"], at.prefix)),
    reader=lambda at: ReferenceReader(Path(os.environ["TMPDIR"], at.prefix)),
)


class NeedsRegion(ReferenceWriter):
    def __init__(self, region, path, retries=0):
        assert (region, retries) == ("north", 3)
        super().__init__(path)


class TellsItsEnvironment(ReferenceWriter):
    def finish(self, metadata, results):
        raise RuntimeError(sorted(v for k, v in os.environ.items() if k.startswith("AWS_")))


tells_environment = backend(TellsItsEnvironment, medium="s3")


class Trickling(ReferenceWriter):
    def finish(self, metadata, results):
        with open(Path(self.checkpoint_id, "padding"), "wb", buffering=0) as file:
            for _ in range(30):
                file.write(b"x")
                time.sleep(0.1)
        super().finish(metadata, results)


trickles = backend(Trickling)
