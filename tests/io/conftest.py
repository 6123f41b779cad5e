import os

import pytest

from tests.support.arrays import many_tensors
from tests.support.http_server import Server
from tests.support.saving import saved


@pytest.fixture(scope="package")
def many():
    """20,000 tensors, the first of them large, and the file that holds them."""
    arrays = many_tensors(20_000)
    arrays["model.layers.0.weight"] = many_tensors(10_000)["model.layers.0.weight"].base
    return arrays, saved(arrays)


@pytest.fixture(autouse=True)
def no_proxies_or_logins(monkeypatch, tmp_path_factory):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("HF_", "HUGGING_", "PTFMT_REQ")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, which are noted and not made."""
    noted = []
    monkeypatch.setattr("ptfmt._io.http_client.sleep", noted.append)
    return noted


@pytest.fixture(scope="package")
def running():
    with Server() as server:
        yield server
        server.shutdown()


@pytest.fixture
def server(running, pauses):
    running.reset()
    return running
