"""Marks for tests that need more than ptfmt, and seeded settings for the properties."""

import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PTFMT_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--slow", action="store_true", help="run the long sweeps too")


def pytest_runtest_setup(item):
    modules = [name for mark in item.iter_markers("needs") for name in mark.args]
    if item.get_closest_marker("torch"):
        modules.append("torch")
    for name in modules:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    if item.get_closest_marker("corpus") and not os.environ.get("PTFMT_CORPUS"):
        pytest.skip("needs PTFMT_CORPUS")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def corpus():
    return Path(os.environ["PTFMT_CORPUS"])
