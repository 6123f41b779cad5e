"""Ways into the kit, shared by its tests."""

import io
import json
import shlex
import sys
import zipfile
from pathlib import Path

from ptfmt.cli import main
from ptfmt.conformance.cases import find_cases

ROOT = Path(__file__).parents[2]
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


def with_pickle(pickled, path=BY_NAME["valid/values/none"].path):
    """The archive at `path`, with another pickle."""
    file = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, pickled if name.endswith(".pkl") else source.read(name))
    return file.getvalue()
