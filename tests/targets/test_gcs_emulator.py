import socket

import pytest

pytest.importorskip("gcp_storage_emulator")
import requests

from conformance.targets.gcs_emulator import BUCKET, emulator

OBJECTS = f"/storage/v1/b/{BUCKET}/o"


@pytest.fixture
def address():
    with emulator() as served:
        yield served


def ask(address, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.request(
            method, "http://{}:{}".format(*address) + path, timeout=30, **options
        )


def put(address, name):
    query = {"uploadType": "media", "name": name}
    ask(address, "POST", f"/upload{OBJECTS}", params=query, data=b"x").raise_for_status()


def names(address, prefix=""):
    listing = ask(address, "GET", OBJECTS, params={"prefix": prefix}).json()
    return [item["name"] for item in listing.get("items", ())]


def test_a_listing_has_the_names_with_the_prefix_in_order(address):
    for name in ("b/2", "c", "b/10", "a", "b0"):
        put(address, name)
    assert names(address, "b/") == ["b/10", "b/2"]
    assert names(address) == ["a", "b/10", "b/2", "b0", "c"]


@pytest.mark.parametrize(
    ("rest", "left"),
    [
        ("Host: h\r\n\r\n", []),
        ("Host: h\r\n", ["a"]),
        ("Ho", ["a"]),
        ("Content-Length: 2\r\n\r\nx", ["a"]),
    ],
)
def test_only_a_whole_request_is_carried_out(address, rest, left):
    put(address, "a")
    with socket.create_connection(address, timeout=30) as client:
        client.sendall(f"DELETE {OBJECTS}/a HTTP/1.1\r\n{rest}".encode())
        client.shutdown(socket.SHUT_WR)
        while client.recv(1 << 16):
            pass
    assert names(address) == left
