import socket

import pytest

from tests.core.support import saved

from .support import many_tensors


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A client library that falls back on its default host must fail the test, not reach it."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **options):
        assert host == "127.0.0.1", f"a test looked up {host}"
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="package")
def many():
    """20,000 tensors, the first of them large, and the file that holds them."""
    arrays = many_tensors(20_000)
    arrays["model.layers.0.weight"] = many_tensors(10_000)["model.layers.0.weight"].base
    return arrays, saved(arrays)
