"""The engine's jobs that run inside workers, where torch and the target are imported."""

import gc
import importlib
import os
import platform
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata

import psutil
import torch
import torch.distributed.checkpoint as dcp

from conformance import compat, masking, scratch, targets
from conformance.adapter import Backend, Target
from conformance.checks import catalogue
from conformance.checks.examples import warm_up_hypothesis
from conformance.engine.description import Description
from conformance.engine.reproducers import hidden_arguments, round_trip_script
from conformance.engine.sandbox import Sandbox
from conformance.errors import UsageError
from conformance.results import CheckResult
from conformance.rigs import bench, forkserver, link, threads
from conformance.rigs.managers.subject import ManagerSubject
from conformance.rigs.place import Place
from conformance.rigs.provenance import Inspection, file_of, note_imports
from conformance.rigs.storages import StorageSubject
from conformance.rigs.subject import Subject
from conformance.rigs.workers import Serving
from conformance.settings import TargetName
from conformance.states.generations import generation
from conformance.targets.importing import module_of

_IMPORT_SECONDS = 180
_SUBJECTS: dict[str, type[bench.Bench]] = {
    "backend": Subject,
    "manager": ManagerSubject,
    "storage": StorageSubject,
}


def warm_up() -> None:
    """Trigger the lazy imports of a save, a load and a Hypothesis run."""
    catalogue()
    compat.spare_dtensors_the_compiler()
    compat.let_errors_cross_ranks()
    with scratch.temporary() as folder:
        state = {**generation(0), "step": 1}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        dcp.load(state, storage_reader=dcp.FileSystemReader(folder))
    warm_up_hypothesis()


def describe(name: TargetName, sandbox: Sandbox, timeout: float) -> Description | UsageError:
    sandbox.enter()
    try:
        described = describe_target(_load(name, timeout))
    except UsageError as error:
        return UsageError(str(error))  # masked here too: the import may have read a .env file
    if name.target is None or name.target in targets.BUILT_IN:
        return described
    module = module_of(name.target.rpartition(":")[0], name.folder).__name__
    return replace(
        described, environment={**described.environment, "adapter_file": file_of(module)}
    )


def _load(name: TargetName, timeout: float) -> Target:
    link.doing(f"importing {name}", slack=max(4, _IMPORT_SECONDS / timeout))
    return targets.load(name)


def describe_target(target: Target) -> Description:
    return Description(
        name=target.name,
        kind=target.kind,
        medium=target.medium,
        guarantees=target.guarantees,
        claims=tuple(target.claims),
        limits=tuple(target.limits),
        known_failures={key: str(reason) for key, reason in target.known_failures.items()},
        checks=tuple(check.info for check in catalogue().values() if check.applies_to(target)),
        all_ids=tuple(catalogue()),
        environment={
            "torch": str(torch.__version__).partition("+")[0],
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "dcp-conformance": _version("dcp-conformance"),
        },
        secrets=masking.known().union(
            *(masking.secrets_in("", value) for value in vars(target).values() if callable(value))
        ),
    )


def serve(
    name: TargetName,
    address: str,
    sandbox: Sandbox,
    env: Mapping[str, str],
    preload: str,
    early: bool,
    timeout: float,
) -> Serving | UsageError | None:
    """Become the fork server of one target, and answer whether its import started threads.

    If `early`, the target is imported here and not in each worker. The answer is then None if a
    fork cannot bring those threads back.
    """
    link.doing(f"importing {name}", slack=max(4, _IMPORT_SECONDS / timeout))
    gc.disable()
    os.environ.update(env)
    sandbox.enter()
    bench.rebuild_target_with(lambda: _load(name, timeout))
    if "AWS_ENDPOINT_URL" in env:
        _warm_up_boto3()
    if preload:
        importlib.import_module(preload)
    note_imports()
    before = psutil.Process().num_threads()
    if early:
        try:
            bench.current_target()
        except UsageError as error:
            return error
        if not threads.can_be_revived():
            return None
    gc.freeze()
    gc.enable()
    return Serving(forkserver.listen(address), psutil.Process().num_threads() > before)


def _warm_up_boto3() -> None:
    """Parse the service model once. The client makes no request and is dropped."""
    import boto3

    boto3.client("s3").get_paginator("list_objects_v2")


def inspect(place: Place) -> Inspection | UsageError:
    try:
        return _subject(place).inspect()
    except UsageError as error:
        return error


def touch_storage(place: Place) -> None:
    _subject(place).touch_storage()


def run_check(place: Place, check_id: str) -> None:
    catalogue()[check_id].function(_subject(place))


def try_round_trip_script(place: Place, result: CheckResult, name: TargetName) -> None:
    """Records the script once it has set itself up, and then ends as the script does."""
    target, timeout = bench.current_target(), place.pool.timeout
    link.doing("writing a reproducer", slack=max(1, 30 / timeout))
    if isinstance(target, Backend) and (script := round_trip_script(result, name, target, timeout)):
        os.environ.update(hidden_arguments(name))
        exec(script := masking.masked(script), scope := {"__name__": "reproducer"})
        link.record("script", script)
        link.doing("running the reproducer")
        scope["main"](place.private)  # type: ignore[operator]


def _subject(place: Place) -> bench.Bench:
    return _SUBJECTS[bench.current_target().kind](place)


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "unknown"
