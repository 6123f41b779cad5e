"""Marks for tests that need more than ptfmt, seeded properties, and the shared fixtures."""

import gc
import importlib.util
import json
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from ptfmt._cli import main
from tests.support.marks import HAS_ML_DTYPES

# Many tests start a Python, where numpy's idle threads would double the cost of importing it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--slow", action="store_true", help="run the long sweeps too")


def pytest_configure(config):
    examples = 100 if config.getoption("--slow") else 20
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=int(os.environ.get("PTFMT_EXAMPLES", examples)),
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """The sweeps were not asked for, so they do not count as skipped."""
    if not config.getoption("--slow"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    """Many tests call the collector, which would go over thousands of test items each time."""
    gc.freeze()


def pytest_runtest_setup(item):
    modules = [name for mark in item.iter_markers("needs") for name in mark.args]
    if item.get_closest_marker("torch"):
        modules.append("torch")
    for name in modules:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    if item.get_closest_marker("corpus") and not os.environ.get("PTFMT_CORPUS"):
        pytest.skip("needs PTFMT_CORPUS")


def _lacked_ml_dtypes(failure):
    """Many tests make a bfloat16 array in passing. `test_missing_packages` holds the rest."""
    lack = r"needs ml_dtypes|No module named 'ml_dtypes'|data type '(b?float|complex32)\w*' not"
    return re.search(lack, str(failure)) is not None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (
        report.failed
        and not HAS_ML_DTYPES
        and _lacked_ml_dtypes(call.excinfo and call.excinfo.value)
    ):
        report.outcome = "skipped"
        report.longrepr = str(item.path), item.location[1], "Skipped: needs ml_dtypes"
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and not HAS_ML_DTYPES and _lacked_ml_dtypes(report.longrepr):
        report.outcome = "skipped"
        report.longrepr = str(collector.path), 0, "Skipped: needs ml_dtypes"
    return report


@pytest.fixture(scope="session")
def torch():
    module = pytest.importorskip("torch")
    # torch allows _DimRange only after this import, so without it the tests' order would matter.
    importlib.import_module("torch._dynamo")
    return module


@pytest.fixture(scope="session")
def corpus():
    return Path(os.environ["PTFMT_CORPUS"])


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A client library that falls back on its default host must fail the test, not reach it."""
    resolve = socket.getaddrinfo

    def guarded(host, *args, **options):
        assert host == "127.0.0.1", f"a test looked up {host}"
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a fresh folder, and checks its status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        result = Result(main(list(map(str, words))), *capsys.readouterr())
        assert status is None or result.status == status, result
        return result

    return run
