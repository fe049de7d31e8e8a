"""A lane's proxy, with controls that its workers reach over a Unix socket."""

import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Listener

from conformance.adapter import Location
from conformance.findings import Broken, describe
from conformance.rigs.s3.bucket import Bucket
from conformance.rigs.s3.endpoint import REGION, Endpoint
from conformance.rigs.s3.proxy import Proxy
from conformance.rigs.s3.requests import Fault, Request, open_uploads
from conformance.rigs.snapshots import Snapshot


class Gateway(ExitStack):
    """The methods below `end_check` are the ones that `Wire` calls."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        super().__init__()
        self.address = address
        self._bucket = Bucket(endpoint)
        self._proxy = self.enter_context(Proxy(endpoint))
        self._listener = self.enter_context(Listener(address, "AF_UNIX", backlog=32))
        self.url = f"http://127.0.0.1:{self._proxy.server_port}"
        self.area = Location(f"s3://{endpoint.bucket}/{endpoint.prefix}", self.url, REGION)
        threading.Thread(target=self._proxy.serve_forever, args=(0.05,), daemon=True).start()
        threading.Thread(target=self._answer, daemon=True).start()
        self.callback(self._stop)

    def end_check(self, prefix: str) -> int:
        """Clean up after a check, and return how many requests it made."""
        proxy = self._proxy
        proxy.arm(None)
        log, proxy.log, proxy.page_size = proxy.log, [], 0
        outage, proxy.outage = proxy.outage, ""
        if outage:
            raise Broken(outage)
        try:
            for upload_id, key in open_uploads(log).items():
                self._bucket.abort(key, upload_id)
            self._bucket.clear(prefix)
        except Exception as error:
            raise Broken(f"The S3 server failed: {describe(error)}") from None
        return len(log)

    def arm(self, fault: Fault | None) -> int:
        self._proxy.arm(fault)
        return len(self._proxy.log)

    def status(self) -> tuple[bool, int]:
        return self._proxy.armed.fired, self._proxy.armed.held

    def progress(self) -> int:
        """A request that is sent again and again is no progress."""
        return len({(r.operation, r.keys, r.target) for r in self._proxy.log if 0 < r.status < 300})

    def log(self, start: int) -> list[Request]:
        return self._proxy.log[start:]

    def set_page_size(self, size: int) -> None:
        self._proxy.page_size = size

    def snapshot(self, prefix: str) -> Snapshot:
        return self._bucket.snapshot(prefix)

    def restore(self, prefix: str, snapshot: Snapshot) -> None:
        self._bucket.restore(prefix, snapshot)

    def _answer(self) -> None:
        while True:
            with suppress(EOFError, ConnectionError), self._listener.accept() as client:
                if (call := client.recv()) is None:
                    return
                try:
                    answer = getattr(self, call[0])(*call[1:])
                except Exception as error:
                    answer = Broken(f"The S3 server failed: {describe(error)}")
                client.send(answer)

    def _stop(self) -> None:
        self._proxy.armed.released.set()
        with suppress(OSError), Client(self.address, "AF_UNIX") as client:
            client.send(None)
        self._proxy.shutdown()
