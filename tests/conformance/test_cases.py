"""The cases are what spec/cases.md says they are, and come with the package."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest

from ptfmt._conformance.cases import TIERS, cases_folder
from ptfmt._conformance.runner import departures
from ptfmt._torch_check.release_rules import RELEASES
from tests.support.cases import ROOT
from tests.support.conformance import CASES, VALID

FILES = sorted(path for path in cases_folder().rglob("*") if path.is_file())


def test_there_are_enough_and_they_are_small():
    assert len(VALID) >= 200
    assert len(CASES) - len(VALID) >= 60
    assert {case.tier for case in VALID} == set(TIERS)
    assert sum(path.stat().st_size for path in FILES) < 2_000_000


def test_every_file_belongs_to_a_case():
    assert sorted(c.path.with_suffix(end) for c in CASES for end in (".pt", ".json")) == FILES


def test_the_json_is_portable():
    def refuse(text):
        raise AssertionError(f"{text} is not for every JSON parser")

    for case in CASES:
        text = case.path.with_suffix(".json").read_text("ascii")
        fields = json.loads(text, parse_constant=refuse, parse_float=refuse)
        assert fields["version"] == 1
        assert ("value" in fields) == case.name.startswith("valid/")
        assert fields["torch"]["verdict"] in ("right", "refused", "wrong", "crashed")


def test_each_departure_of_torchs_names_real_cases():
    for entry in (entry for release in RELEASES for entry in departures(release)):
        for pattern in entry["cases"]:
            assert any(case.matches(pattern) for case in CASES), pattern


def test_no_file_embeds_a_local_path():
    local = re.compile(rb"/(home|root|Users|tmp|opt|work|usr)/|site-packages|[A-Z]:\\\\?Users")
    assert [path for path in FILES if local.search(path.read_bytes())] == []


# The `torch` field is copied: test_torch.py compares it with a torch that is already running.
_REMAKE = """
import pathlib, sys, make_cases
from ptfmt._conformance.cases import Case, cases_folder
root = pathlib.Path(sys.argv[1])
make_cases.make(root, lambda path, _: Case(cases_folder() / path.relative_to(root)).torch)
"""


@pytest.mark.torch
def test_the_script_makes_the_same_cases_again(tmp_path):
    command = [sys.executable, "-c", _REMAKE, tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=ROOT / "spec", env=environment, check=True, timeout=900)
    made = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.glob("*/*/*")}
    kept = {path.relative_to(cases_folder()): path.read_bytes() for path in FILES}
    assert made.keys() == kept.keys()
    assert [str(name) for name in kept if made[name] != kept[name]] == []


@pytest.mark.needs("hatchling")
def test_the_cases_run_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, timeout=300)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)

    def run(*words):
        command = [sys.executable, "-m", "ptfmt", "conformance", *words]
        return subprocess.check_output(command, cwd=site, text=True, timeout=300)

    listed = run("--list").splitlines()
    assert len(listed) == len(CASES)
    assert all(path.startswith(str(site.resolve())) for path in listed)
    assert json.loads(run("--tier", "meta", "--json"))["passed"]
    assert (site / "ptfmt" / "_conformance" / "departures.json").is_file()
