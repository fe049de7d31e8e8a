"""One target's run, as the process that owns it sees it."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Client, Listener

from conformance.engine.description import Description
from conformance.engine.host import Host, Site
from conformance.engine.lane import Lane, describe
from conformance.engine.summary import summarise
from conformance.masking import known, remember
from conformance.results import CheckResult, Report
from conformance.rigs.s3.endpoint import require_usable
from conformance.settings import Settings, TargetName


@dataclass(frozen=True)
class Briefing:
    """All that another process needs to take part in the run."""

    site: Site
    name: TargetName
    settings: Settings
    description: Description

    def lane(self) -> Lane:
        return Lane(self.site, self.name, self.settings, self.description)


def ask_for_briefing(address: str) -> Briefing | None:
    """Waits until the session is prepared. None if it could not be, or has ended."""
    with suppress(EOFError, OSError), Client(address, "AF_UNIX") as line:
        line.send(True)
        briefing: Briefing | None = line.recv()
        return briefing
    return None


class Session(ExitStack):
    """Starts the fork server at once. `prepare` waits for it, and finds any wrong usage."""

    def __init__(self, name: TargetName, settings: Settings) -> None:
        super().__init__()
        require_usable(settings.s3_server)
        self.name, self.settings = name, settings
        self.environment: dict[str, str] = {}
        self.prepared = False
        self._started = time.monotonic()
        self._host = self.enter_context(Host(settings))
        self.home = self._host.site.home
        self.address = os.path.join(self._host.site.sockets, "briefing")
        self._listener = self.enter_context(Listener(self.address, "AF_UNIX", backlog=128))

    def prepare(self) -> None:
        """Afterwards, whether it raised or not, `ask_for_briefing` gets its answer."""
        answer = None
        try:
            self._prepare()
            answer, self.prepared = self.briefing, True
        finally:
            threading.Thread(target=self._brief, args=(answer,), daemon=True).start()
            self.callback(self._stop_briefing)

    def _brief(self, answer: Briefing | None) -> None:
        """Over a socket and not in a file, since it may hold the keys of the user's store."""
        while True:
            with suppress(EOFError, ConnectionError), self._listener.accept() as asker:
                if not asker.recv():
                    return
                asker.send(answer)

    def _stop_briefing(self) -> None:
        with suppress(OSError), Client(self.address, "AF_UNIX") as line:
            line.send(False)

    def _prepare(self) -> None:
        self.description = describe(self._host.site, self.name, self.settings)
        self.checks = self.description.selected(self.settings.only)
        if self.description.medium == "s3":
            self._host.start_s3()
            assert self._host.site.endpoint is not None
            self.environment |= self._host.site.endpoint.facts
        site = self._host.site
        self.lane = self.enter_context(Lane(site, self.name, self.settings, self.description))
        self.environment |= self.lane.inspect()
        remember(filter(None, site.endpoint.keys if site.endpoint else ()))
        told = replace(self.description, secrets=known())
        self.briefing = Briefing(site, self.name, self.settings, told)

    def report(self, results: Sequence[CheckResult], interrupted: str = "") -> Report:
        return summarise(
            self.description,
            self.settings,
            results,
            environment=self.environment,
            command=self.settings.command(self.name),
            seconds=time.monotonic() - self._started,
            interrupted=interrupted,
        )
