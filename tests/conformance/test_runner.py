"""The kit can fail: each kind of bad reader and writer gets the verdict that it deserves."""

import json
import time
from xml.etree import ElementTree

import pytest

from ptfmt._cli import main
from ptfmt._conformance import programs
from ptfmt._conformance.runner import run_reader
from ptfmt._conformance.verdicts import Refused
from tests.support.cases import ROOT
from tests.support.conformance import BY_NAME, VALID, conformance, python, selecting, toy, verdicts

from . import toy_reader

VECTOR, MATRIX = "valid/dense/vector", "valid/dense/matrix"
TRANSPOSED, OVERRUN = "valid/views/transposed", "invalid/views/size_overrun"
CATCHES = {
    "strides": TRANSPOSED,
    "offset": "valid/views/offset",
    "byte_order": "valid/containers/big_endian_float32",
    "neg": "valid/views/neg",
}


def test_a_sound_reader_passes(capsys):
    names = [VECTOR, *CATCHES.values()]
    status, entries = conformance(capsys, "--reader", toy(), *selecting(*names, OVERRUN))
    assert status == 0
    assert verdicts(entries) == dict.fromkeys(names, "right") | {OVERRUN: "refused"}


@pytest.mark.parametrize(("fault", "name"), CATCHES.items())
def test_a_reader_that_overlooks_one_thing_is_wrong(capsys, fault, name):
    status, entries = conformance(capsys, "--reader", toy(fault), *selecting(VECTOR, name))
    assert status == 1
    assert verdicts(entries) == {VECTOR: "right", name: "wrong"}
    assert "value['x'] byte" in entries[name]["note"]


def test_a_partial_reader_written_from_the_specification_is_never_wrong():
    class InProcess:
        def read(self, case):
            try:
                return toy_reader.read(case.path)
            except Exception as error:
                raise Refused(repr(error)) from None

    cases = [case for case in VALID if case.tier in ("dense", "views", "dtypes", "containers")]
    found = [result.verdict for result in run_reader(InProcess(), cases, False, 1).results]
    assert set(found) == {"right", "refused"}
    assert found.count("right") > 60


def test_strict_requires_the_details(capsys):
    status, entries = conformance(capsys, "--reader", toy(), "--strict", *selecting(VECTOR))
    assert (status, entries[VECTOR]["verdict"]) == (1, "wrong")


def test_refusing_everything_does_not_pass(capsys):
    reader = python("-Sc", "import sys; sys.exit('not today')", "{}")
    status, entries = conformance(capsys, "--reader", reader, *selecting(VECTOR, OVERRUN))
    assert status == 1
    assert [(e["verdict"], e["passed"], e["note"]) for e in entries.values()] == [
        ("refused", False, "not today"),
        ("refused", True, "not today"),
    ]


def test_accepting_an_invalid_case_is_wrong(capsys):
    name = "invalid/dense/storage_long"
    status, entries = conformance(capsys, "--reader", toy(), *selecting(name))
    assert (status, verdicts(entries)) == (1, {name: "wrong"})


def misbehaving(code):
    """A reader that runs `code` for the matrix, and copies out the answer for any other case."""
    script = f"""import os, subprocess, sys, time
if sys.argv[1].endswith('matrix.pt'):
    {code}
else:
    print(open(sys.argv[1][:-2] + 'json').read())"""
    return python("-Sc", script, "{}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "note"),
    [
        ("print('hello')", "not JSON"),
        ("pass", "not JSON"),
        ("os.write(1, bytes(range(128, 256)))", "not JSON"),
        ("print('[' * 100000)", "not JSON"),
        ("print([1])", '"version": 1'),
        ("""print('{"version": 2, "value": {"type": "none"}}')""", '"version": 1'),
        ("""print('{"version": 1}')""", "not a description"),
        ("""print('{"version": 1, "value": {"type": "dict", "items": [3]}}')""", "not a descr"),
        ("""print('{"version": 1, "value": {"type": "ref", "to": 4}}')""", "not a description"),
        ("while True: os.write(1, bytes(1 << 16))", "printed more than"),
        ("while True: os.write(2, bytes(1 << 16))", "printed more than"),
        ("sys.exit(2)", "status 2"),
        ("os.kill(os.getpid(), 9)", "status"),
    ],
)
def test_rubbish_fails_that_case_only(capsys, monkeypatch, code, note):
    monkeypatch.setattr(programs, "_MAX_OUTPUT", 1 << 20)
    status, entries = conformance(capsys, "--reader", misbehaving(code), *selecting(MATRIX, VECTOR))
    assert (status, verdicts(entries)) == (1, {MATRIX: "crashed", VECTOR: "right"})
    assert note in entries[MATRIX]["note"]


def test_a_hang_fails_that_case_only_and_leaves_nothing_running(capsys, tmp_path):
    pulse = tmp_path / "pulse"
    child = (
        f"import time\nfor _ in range(2000): open({str(pulse)!r}, 'a').write('.'); time.sleep(.01)"
    )
    reader = misbehaving(f"subprocess.run([sys.executable, '-Sc', {child!r}])")
    words = "--reader", reader, "--timeout", "3", *selecting(MATRIX, VECTOR)
    status, entries = conformance(capsys, *words)
    assert (status, verdicts(entries)) == (1, {MATRIX: "crashed", VECTOR: "right"})
    assert entries[MATRIX]["note"] == "gave no answer in 3 s"
    time.sleep(0.1)
    beats = pulse.read_text()
    time.sleep(0.2)
    assert pulse.read_text() == beats


def writer(code):
    start = "import sys; data = open(sys.argv[1], 'rb').read(); out = sys.argv[2]"
    return python("-Sc", f"{start}; {code}", "{in}", "{out}")


def copying(name):
    return f"open(out, 'wb').write(open({str(BY_NAME[name].path)!r}, 'rb').read())"


@pytest.mark.parametrize(
    ("code", "verdict", "note"),
    [
        ("open(out, 'wb').write(data)", "right", ""),
        (copying(MATRIX), "wrong", "shape"),
        ("open(out, 'wb').write(data[:-30])", "wrong", "invalid file"),
        ("open(out, 'wb').write(data[:704] + b'?' + data[705:])", "wrong", "CRC"),
        ("pass", "crashed", "wrote no file"),
        ("sys.exit(1)", "refused", ""),
    ],
)
def test_writers(capsys, code, verdict, note):
    status, entries = conformance(capsys, "--writer", writer(code), *selecting(VECTOR, OVERRUN))
    assert (status, verdicts(entries)) == (int(verdict != "right"), {VECTOR: verdict})
    assert note in entries[VECTOR].get("note", "")


def test_a_writer_whose_file_torch_would_refuse_is_wrong(capsys):
    code = (
        "import zipfile as z; a, b = z.ZipFile(sys.argv[1]), z.ZipFile(out, 'w'); "
        "[b.writestr(n, a.read(n)) for n in a.namelist() if n != 'archive/version']; b.close()"
    )
    _, entries = conformance(capsys, "--writer", writer(code), *selecting(VECTOR))
    assert entries[VECTOR]["verdict"] == "wrong"
    assert "weights_only would refuse" in entries[VECTOR]["note"]


def test_the_table_counts_by_tier(capsys):
    words = "--reader", toy("strides"), *selecting(VECTOR, TRANSPOSED, OVERRUN, "valid/sparse/coo")
    assert main(["conformance", *words]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:7] == [
        "tier right refused wrong crashed | refused wrong crashed",
        "dense 1 0 0 0 | 0 0 0",
        "views 0 0 1 0 | 1 0 0",
        "sparse 0 1 0 0 | 0 0 0",
        "all 1 1 1 0 | 1 0 0",
    ]
    assert lines[7].startswith(f"wrong {TRANSPOSED}: ")
    assert lines[9] == "2 of 4 cases pass"


def test_json_counts_by_tier(capsys):
    words = "--json", "--reader", misbehaving("pass"), *selecting(MATRIX, VECTOR)
    assert main(["conformance", *words]) == 1
    (suite,) = json.loads(capsys.readouterr().out)["suites"]
    assert suite["tiers"]["dense"]["valid"] == {"right": 1, "refused": 0, "wrong": 0, "crashed": 1}


def test_junit_tells_crashes_from_failures(capsys):
    reader = misbehaving("sys.stderr.write('\\x1b[2J<&'); sys.exit(9)")
    words = "--junit", "--reader", reader, *selecting(MATRIX, VECTOR)
    assert main(["conformance", *words]) == 1
    (suite,) = ElementTree.fromstring(capsys.readouterr().out)
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["2", "0", "1"]
    assert suite.find("testcase/error").get("message").endswith("\\x1b[2J<&")

    main(["conformance", "--junit", "--reader", toy("strides"), *selecting(TRANSPOSED)])
    failure = ElementTree.fromstring(capsys.readouterr().out).find("*/testcase/failure")
    assert failure.get("type") == "wrong"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--reader", "cat"], "needs {}"),
        (["--reader", ""], "needs {}"),
        (["--reader", "no-such-program {}"], "not a program"),
        (["--reader", "cat '{}"], "quotation"),
        (["--writer", "cp {in}"], "needs {out}"),
        (["--writer", "cp {in} {out}", "--case", OVERRUN], "only valid cases"),
        (["--torch", "no-such-python"], "not a program"),
        (["--tier", "tensors"], "invalid choice"),
        (["--case", VECTOR, "--case", "vectr"], "'vectr'"),
        (["--timeout", "nan"], "--timeout"),
        (["--json", "--junit"], "only one"),
    ],
)
def test_wrong_usage_runs_nothing(capsys, words, complaint):
    assert main(["conformance", *words]) == 2
    printed = capsys.readouterr()
    assert complaint in printed.err
    assert not printed.out


def test_list_gives_the_files_of_a_tier(capsys):
    assert main(["conformance", "--list", "--tier", "meta"]) == 0
    expected = (ROOT / "spec" / "cases").resolve().glob("*/meta/*.pt")
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(map(str, expected))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("ptloader", "ztensor")]
)
def test_the_adapters_speak_the_protocol(capsys, name):
    reader = python(ROOT / "examples" / f"{name}_reader.py", "{}")
    words = "--reader", reader, *selecting(MATRIX, "invalid/containers/text_file")
    assert conformance(capsys, *words)[0] == 0
