"""One process's means to run one target's checks, one at a time."""

import os
import pkgutil
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import psutil

from conformance import reproducers
from conformance.adapter import Location
from conformance.engine.description import Description
from conformance.engine.grading import Evidence, blames_torch, grade, may_be_upstream
from conformance.engine.host import Site
from conformance.errors import HarnessError, UsageError
from conformance.findings import Broken, Finding, Violation
from conformance.results import CheckInfo, CheckResult, Outcome, Status
from conformance.rigs import daemons
from conformance.rigs.place import Place
from conformance.rigs.workers import Pool, Worker
from conformance.settings import Settings, TargetName

if TYPE_CHECKING:
    from conformance.rigs.s3.gateway import Gateway

_HANGS_AT_FULL_TIMEOUT = 2  # by then the verdict is settled, and waiting less cannot change it
_SHORT_TIMEOUT = 5.0
_CONTROL = TargetName("reference")


def _inside(function: str, *arguments: Any) -> Any:
    """Named, not imported, so that the calling process never loads torch."""
    return pkgutil.resolve_name(f"conformance.engine.inside:{function}")(*arguments)


def _zygote(site: Site, settings: Settings) -> Pool:
    memory = (12 if settings.profile == "thorough" else 4) << 30
    return Pool(site.zygote, settings.timeout, min(memory, psutil.virtual_memory().total * 3 // 4))


def _ask_zygote(
    stack: ExitStack, site: Site, settings: Settings, name: TargetName, job: "partial[Any]"
) -> Any:
    """Run a job that imports the target, with this process's module path."""
    path = [os.path.abspath(entry) for entry in sys.path]
    # A short --timeout is meant for saves and loads, not for importing a large package.
    pool = replace(_zygote(site, settings), timeout=max(settings.timeout, 15))
    try:
        worker = stack.enter_context(Worker(pool, partial(_with_path, path, job)))
        answer = worker.ending().result()
    except Violation as violation:
        story = "\n".join([f"Cannot import {name}. {violation}", *violation.details])
        raise UsageError(story) from None
    except Finding as finding:
        log = site.log.read_text(errors="replace")[-2000:] if site.log.exists() else ""
        raise HarnessError(f"{finding}\n{log}".strip()) from None
    if isinstance(answer, UsageError):
        raise answer
    return answer


def _with_path(path: list[str], job: "partial[Any]") -> Any:
    sys.path[:] = path
    return job()


def describe(site: Site, name: TargetName, settings: Settings) -> Description:
    with ExitStack() as stack:
        found: Description = _ask_zygote(
            stack, site, settings, name, partial(_inside, "describe", name)
        )
    return found.under(settings)


class Lane(ExitStack):
    def __init__(
        self,
        site: Site,
        name: TargetName,
        settings: Settings,
        description: Description,
        area: str = "",
    ) -> None:
        """`area` is where checkpoints go, if lanes on several hosts must agree on it."""
        super().__init__()
        self.site, self.name, self.settings, self.description = site, name, settings, description
        self._hangs = 0
        self._runs = 0
        self._gateway: Gateway | None = None
        self._servers: dict[str, Pool] = {}
        with ExitStack() as undo:
            undo.push(self)
            self._home = self._folder(site.home)
            self._sockets = self._folder(site.sockets)
            self._start(area)
            undo.pop_all()

    def run(self, check: CheckInfo) -> CheckResult:
        started = time.monotonic()
        evidence = self.gather(check.id)
        result = self.grade(check, evidence)
        self._hangs += result.status is Status.FAIL and result.outcome is Outcome.HANG
        return replace(
            result,
            seconds=round(time.monotonic() - started, 3),
            replay=self.settings.command(self.name, only=check.id),
            reproducer=self._reproducer(result),
        )

    def grade(self, check: CheckInfo, evidence: Evidence) -> CheckResult:
        """Runs the control, if a failure may be torch's."""
        upstream = may_be_upstream(check, evidence) and blames_torch(
            evidence, self._control.gather(check.id)
        )
        return grade(check, evidence, self.description, upstream)

    def inspect(self) -> Mapping[str, str]:
        """Build the target once, and return the versions of the packages that it comes from."""
        evidence = self._in_worker("inspect")
        if isinstance(evidence.value, UsageError):
            raise evidence.value
        return evidence.value or {}

    def gather(self, check_id: str) -> Evidence:
        if self._silent:
            return Evidence(Broken(self._silent))
        preload = next((c.preload for c in self.description.checks if c.id == check_id), "")
        return self._in_worker("run_check", check_id, preload=preload)

    def place(self, label: str, preload: str = "") -> Place:
        """A new place for one check."""
        timeout = self.settings.timeout
        if self._hangs >= _HANGS_AT_FULL_TIMEOUT:
            timeout = min(timeout, _SHORT_TIMEOUT)
        private = os.path.join(self._home, label)
        os.mkdir(private)
        return Place(
            pool=replace(self._server(preload), timeout=timeout),
            profile=self.settings.profile,
            seed=self.settings.seed,
            limits=self.description.limits,
            area=self._area / label,
            shared_area=self._area / "shared",
            private=private,
            shared_private=self._home,
            temporary=self._env["TMPDIR"],
            gateway=self._gateway.address if self._gateway else None,
        )

    def _reproducer(self, result: CheckResult) -> str:
        """A script is a courtesy: whatever goes wrong in writing it leaves the result as it is."""
        passes = result.status is Status.FAIL and result.id in self.description.known_failures
        if result.outcome is None or passes or not result.id.startswith(reproducers.GROUPS):
            return ""
        settings = replace(self.settings, limits=self.description.limits)
        return self._in_worker("reproducer", result, self.name, settings).value or ""

    def _in_worker(self, function: str, *arguments: Any, preload: str = "") -> Evidence:
        return self.in_worker(lambda place: _inside(function, place, *arguments), preload)

    def in_worker(
        self, job: Callable[[Place], Any], preload: str = "", memory: int = 0
    ) -> Evidence:
        """Run `job` at a new place, and clean up after it. `memory` adds to the worker's limit."""
        self._runs += 1
        evidence = Evidence()
        try:
            place = self.place(f"c{self._runs}", preload)
        except OSError as error:
            return Evidence(Broken(f"Cannot write to the scratch folder: {error}"))
        pool = replace(place.pool, memory=place.pool.memory + memory)
        try:
            with Worker(pool, partial(job, place)) as worker:
                ending = worker.ending(evidence.add)
            evidence.value, evidence.finding = ending.value, ending.finding
        except Broken as broken:
            evidence.finding = broken
        folders = {self.site.home, self.site.root, self.site.sockets}
        evidence.free = min((shutil.disk_usage(folder).free, folder) for folder in folders)
        daemons.remove_tree(place.private)
        if self._gateway is None:
            daemons.remove_tree(place.area.uri)
            return evidence
        try:
            evidence.requests = self._gateway.end_check(place.area.prefix)
        except Broken as outage:
            evidence.finding = outage
        return evidence

    @cached_property
    def _silent(self) -> str:
        """Why no S3 check can mean anything, if the target does not use the suite's server."""
        if self._gateway is None:
            return ""
        evidence = self._in_worker("touch_storage")
        if evidence.requests or isinstance(evidence.finding, Broken):
            return ""
        ended = f" Its save ended so: {evidence.finding}" if evidence.finding else ""
        return (
            f"{self.description.name} sent no request to the suite's S3 endpoint. It must honour"
            " AWS_ENDPOINT_URL, or be given `at.endpoint_url` by an adapter. If it stores to"
            f" local disk, its medium is 'local'.{ended}"
        )

    @cached_property
    def _control(self) -> "Lane":
        settings = replace(self.settings, claims=(), limits=(), known_failures={})
        control = describe(self.site, _CONTROL, settings)
        return self.enter_context(Lane(self.site, _CONTROL, settings, control))

    def _folder(self, parent: str) -> str:
        folder = tempfile.mkdtemp(prefix="lane-", dir=parent)
        self.callback(daemons.remove_tree, folder)
        return folder

    def _start(self, area: str) -> None:
        # Its path must be short, since multiprocessing and torch make their sockets in it.
        self._env = {"TMPDIR": os.path.join(self._sockets, "t")}
        os.mkdir(self._env["TMPDIR"])
        if self.description.medium == "s3":
            from conformance.rigs.s3.gateway import Gateway

            assert self.site.endpoint is not None
            control = os.path.join(self._sockets, "s3")
            self._gateway = self.enter_context(Gateway(self.site.endpoint, control))
            self._area = self._gateway.area / (
                area or os.path.basename(self._home).replace("_", "0")
            )
            self._env["AWS_ENDPOINT_URL"] = self._gateway.url
        else:
            self._area = Location(area or self._folder(self.site.root))
        self._server("")

    def _server(self, preload: str) -> Pool:
        """The target's fork server. One with more imported is apart, since it forks slower."""
        if preload not in self._servers:
            address = os.path.join(self._sockets, f"fork{len(self._servers)}")
            for early in (True, False):
                job = partial(_inside, "serve", self.name, address, self._env, preload, early)
                if _ask_zygote(self, self.site, self.settings, self.name, job) is not None:
                    break
            self._servers[preload] = replace(_zygote(self.site, self.settings), address=address)
        return self._servers[preload]
