"""The process that owns a run's S3 server: it starts it, probes it, and takes it away."""

import dataclasses
import json
import os
import signal
import sys
import uuid
from contextlib import ExitStack
from typing import Any

from conformance.errors import UsageError
from conformance.findings import describe
from conformance.media.s3 import servers
from conformance.media.s3.bucket import Bucket
from conformance.media.s3.probe import probe
from conformance.process import daemons


def main(server: str, home: str, answer: int) -> None:
    def tell(**message: Any) -> None:
        os.write(answer, json.dumps(message).encode() + b"\n")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        stack.callback(daemons.kill_descendants)
        try:
            endpoint = servers.start(
                server, home, f"dcp-conformance-{uuid.uuid4().hex[:12]}", stack
            )
            bucket = Bucket(endpoint)
            if endpoint.borrowed:
                stack.callback(bucket.delete_versions, endpoint.prefix)
                stack.callback(bucket.clear, endpoint.prefix)
                stack.callback(bucket.abort_uploads, endpoint.prefix)
            else:
                bucket.s3.create_bucket(Bucket=endpoint.bucket)
            facts = {**endpoint.facts, **probe(bucket, f"{endpoint.prefix}/probe")}
            tell(endpoint=dataclasses.asdict(dataclasses.replace(endpoint, facts=facts)))
        except UsageError as error:
            tell(usage=str(error))
        except Exception as error:
            tell(error=describe(error))
        sys.stdin.read()
    os._exit(0)  # moto's interpreter takes most of a second to shut down
