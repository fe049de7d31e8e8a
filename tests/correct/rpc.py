"""A backend on a company's own binary protocol, with its server and an fsspec view of it."""

import pickle
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

from fsspec import AbstractFileSystem

from conformance import Backend
from tests.correct import common


def framed(data):
    return struct.pack(">Q", len(data)) + data


def unframed(stream):
    header = stream.read(8)
    if len(header) < 8 or len(data := stream.read(size := struct.unpack(">Q", header)[0])) < size:
        raise ConnectionError("the message broke off")
    return data


class Handler(StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        blobs = self.server.blobs
        with suppress(OSError):
            verb, key, data = pickle.loads(unframed(self.rfile))
            if verb == "put":
                blobs[key] = data
            elif verb == "delete":
                blobs.pop(key, None)
            if verb == "list":
                data = pickle.dumps({k: len(v) for k, v in [*blobs.items()] if k.startswith(key)})
            else:
                data = blobs.get(key) if verb == "get" else b""
            self.wfile.write(framed(b"-" if data is None else b"+" + data))


@contextmanager
def server():
    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as running:
        running.blobs, running.daemon_threads = {}, True
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running.server_address


class Client:
    attempts = 2
    read_answer = staticmethod(unframed)

    def __init__(self, at):
        self.path, self.address = at.uri, (at.host, at.port)

    def ask(self, verb, key, data=b""):
        for attempts_left in reversed(range(self.attempts)):
            try:
                with socket.create_connection(self.address) as line, line.makefile("rb") as stream:
                    line.sendall(framed(pickle.dumps((verb, key, data))))
                    answer = self.read_answer(stream)
                break
            except ConnectionError:
                if not attempts_left:
                    raise
        if answer == b"-":
            raise FileNotFoundError(key)
        return answer[1:]


class Writer(Client, common.Writer):
    checksums = True

    def store(self, shard, payloads):
        """In one request, and with each item's place in it."""
        payloads, start = list(payloads), 0
        self.ask("put", f"{self.path}/{shard.name}", b"".join(payloads))
        for payload in payloads:
            yield start, payload
            start += len(payload)

    def publish(self, manifest):
        self.ask("put", f"{self.path}/manifest", manifest)


class Reader(Client, common.Reader):
    checksums = True

    def manifest(self, rank):
        self.shards = {}
        return self.ask("get", f"{self.path}/manifest")

    def fetch(self, blob):
        if blob.shard not in self.shards:
            self.shards[blob.shard] = self.ask("get", f"{self.path}/{blob.shard}")
        return self.shards[blob.shard][blob.address : blob.address + blob.size]


class Blobs(AbstractFileSystem):
    cachable = False

    def __init__(self, at):
        super().__init__()
        self.ask = Client(at).ask

    def find(self, path, **_):
        sizes = pickle.loads(self.ask("list", f"{path}/"))
        return {name: {"size": size, "type": "file"} for name, size in sizes.items()}

    def cat_file(self, path):
        return self.ask("get", path)

    def pipe_file(self, path, value):
        self.ask("put", path, value)

    def rm_file(self, path):
        self.ask("delete", path)


def adapter(name, writer=Writer, reader=Reader, **more):
    more = {"service": server, "filesystem": lambda at: (Blobs(at), at.uri)} | more
    return Backend(name=name, medium="service", writer=writer, reader=reader, **more)


backend = adapter("rpc", claims={"atomic-overwrite", "detects-corruption", "relocatable"})
blind = adapter("rpc", filesystem=None)
unserved = adapter("rpc", service=None)
