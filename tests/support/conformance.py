"""Ways into the kit, shared by its tests."""

import json
import shlex
import sys

from ptfmt._cli import main
from ptfmt._conformance.cases import find_cases

from .cases import ROOT

CASES = find_cases()
VALID = [case for case in CASES if case.valid]
BY_NAME = {case.name: case for case in CASES}


def name_of(case):
    return case.name


def python(*words):
    """A command line that runs this interpreter."""
    return shlex.join([sys.executable, *map(str, words)])


def toy(*fault):
    return python("-S", ROOT / "tests" / "conformance" / "toy_reader.py", "{}", *fault)


def selecting(*names):
    return [word for name in names for word in ("--case", name)]


def conformance(capsys, *words):
    """The exit status of `ptfmt conformance`, and each case's entry in its first suite."""
    status = main(["conformance", "--json", *words])
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] == (status == 0)
    return status, {entry["name"]: entry for entry in report["suites"][0]["cases"]}


def verdicts(entries):
    return {name: entry["verdict"] for name, entry in entries.items()}
