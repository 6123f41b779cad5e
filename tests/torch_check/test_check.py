"""`check` says what torch does. Each case's JSON records that, and a live torch confirms it."""

import argparse
import gzip
import io
import json
import operator
import os
import pickle
import random
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import main
from ptfmt._torch_check import release_rules
from tests.support.alterations import ODD_ARGUMENTS, WRONG_ARGUMENTS, altered
from tests.support.archives import with_pickle
from tests.support.cases import ROOT
from tests.support.conformance import BY_NAME, CASES, VALID, name_of
from tests.support.opcodes import value


def check(name, **options):
    return ptfmt.check(BY_NAME[name].path, **options)


def places(answer):
    return [(problem.kind, problem.name) for problem in answer.problems]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_agrees_with_what_torch_did(case):
    answer = ptfmt.check(case.path, torch_version=case.torch["release"])
    imports = "\n".join(f"import {module}" for module in case.torch["imports"])
    assert answer.ok == (case.torch["weights_only"] and not imports)
    if case.torch["weights_only"]:
        assert answer.cure == imports


# Each range was seen with spec/release_matrix.py.
@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("dense/vector", "1.13", "2.16"),
        ("dense/zip64_sizes", "1.13", "2.16"),
        ("dense/zip64_offsets", "2.6", "2.16"),
        ("values/floats", "2.1", "2.16"),
        ("quantized/qint8", "2.4", "2.16"),
        ("values/set", "2.6", "2.16"),
        ("dtypes/float4_e2m1fn_x2", "2.9", "2.16"),
        ("dtypes/bcomplex32", "2.14", "2.16"),
        ("containers/legacy", "1.13", "2.14"),
        ("nested/jagged_minimal", "2.6", "2.14"),
    ],
)
def test_from_which_release(name, first, last):
    answer = check(f"valid/{name}")
    assert (answer.since, answer.releases[-1]) == (first, last)
    for release in release_rules.RELEASES:
        assert check(f"valid/{name}", torch_version=release).ok == (release in answer.releases)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("valid/objects/namespace", ("global", "argparse.Namespace")),
        ("valid/values/protocol_4", ("opcode", "MEMOIZE")),
        ("invalid/dense/storage_missing", ("record", "data/0")),
        ("valid/containers/tar", ("format", "the tar format")),
    ],
)
def test_it_names_what_is_in_the_way(name, place):
    assert place in places(check(name))


def test_it_lists_every_global_even_past_an_opcode_that_stops_torch():
    answer = ptfmt.check(with_pickle(pickle.dumps([os.stat_result, random.Random], protocol=4)))
    assert {("global", "os.stat_result"), ("global", "random.Random")} < set(places(answer))
    assert answer.cure is None


@pytest.mark.parametrize(("name", "old", "new"), WRONG_ARGUMENTS)
def test_arguments_of_the_wrong_type_stop_torch(name, old, new):
    assert ptfmt.check(altered(name, old, old)).ok
    (problem,) = ptfmt.check(altered(name, old, new)).problems
    assert problem.kind == "value"


@pytest.mark.parametrize(("name", "old", "new"), ODD_ARGUMENTS)
def test_odd_arguments_that_torch_takes_pass(name, old, new):
    assert ptfmt.check(altered(name, old, new)).ok


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.6", "2.13", "2.16"])
def test_the_commands_that_it_advises_cure_what_they_are_advised_for(capsys, tmp_path, release):
    tried = 0
    for case in VALID:
        for problem in ptfmt.check(case.path, torch_version=release).problems:
            if advice := re.search(r"`ptfmt (repack.*)`", problem.cure):
                target = tmp_path / "cured.pt"
                assert main([*advice[1].split(), "--force", str(case.path), str(target)]) == 0
                left = ptfmt.check(target, torch_version=release).problems
                assert problem not in left, case.name
                tried += 1
    assert tried > 10


def test_a_release_that_is_too_old_is_told_to_upgrade():
    (problem,) = check("valid/dtypes/float4_e2m1fn_x2", torch_version="2.6.0+cu124").problems
    assert problem.cure == "use torch 2.9 or later"


@pytest.mark.parametrize("name", [b"x]); print([y", b"x\x1b[2J", b"class"])
def test_a_name_from_the_file_never_becomes_other_code(name):
    answer = ptfmt.check(with_pickle(b"\x80\x02cmodule\n" + name + b"\n."))
    assert not answer.ok
    assert answer.cure is None
    assert "\x1b" not in str(answer)


@pytest.mark.parametrize("release", ["2.4", "2.13"])
@pytest.mark.parametrize("function", [os.getcwd, shutil.rmtree, open, eval, subprocess.Popen])
def test_allowing_a_way_into_the_system_is_never_advised(function, release):
    answer = ptfmt.check(with_pickle(pickle.dumps(function, 2)), torch_version=release)
    (problem,) = answer.problems
    assert "--drop-foreign" in problem.cure


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("wrap", [with_pickle, bytes], ids=["torch.save", "pickle.dump"])
@pytest.mark.parametrize("runner", [os.system, subprocess.run, exec, runpy.run_path, pickle.loads])
def test_a_way_to_run_code_comes_first_and_is_marked(cli, runner, wrap, protocol):
    """Protocol 2 calls `subprocess` by its name in Python 2, `commands`."""
    harmless = [argparse.Namespace, os.stat_result, subprocess.CalledProcessError, operator.add]
    Path("a.pt").write_bytes(wrap(pickle.dumps([*harmless, runner], protocol)))
    first, *others = ptfmt.check("a.pt").problems
    assert first.runs_code
    assert first.name.endswith(f"{runner.__module__.strip('_')}.{runner.__name__}")
    assert not any(problem.runs_code for problem in others)
    assert cli("check", "a.pt", status=1).out.splitlines()[1].endswith("it can run any code")

    summary = cli("info", "a.pt", "--json").json
    assert summary["runs_code"] == summary["foreign_globals"][:1] == [first.name]
    assert len(summary["foreign_globals"]) == 5
    marked = [row for row in cli("info", "a.pt").rows if "(can" in row]
    assert [row[:3] for row in marked] == [["foreign", "globals", first.name]]


@pytest.mark.parametrize(
    ("module", "name", "runs_code"),
    [
        ("torch.serialization", "os.system", True),
        ("builtins", "eval.__call__", True),
        ("argparse", "gettext.__globals__.get", True),
        ("code.models", "Net", False),
        ("numpy.random._pickle", "__generator_ctor", False),
    ],
)
def test_a_name_is_judged_by_what_it_reaches(module, name, runs_code):
    pickled = b"\x80\x04" + value(module) + value(name) + b"\x93."
    assert ptfmt.check(with_pickle(pickled)).problems[0].runs_code == runs_code


@pytest.mark.parametrize(
    ("indices", "is_refused"),
    [([[0, 0], [0, 0]], True), ([[1, 0], [0, 1]], True), ([[0, 1], [1, 0]], False)],
)
def test_a_sparse_tensor_must_be_as_coalesced_as_it_says(indices, is_refused):
    """The first is what a skeleton holds."""
    skeleton = BY_NAME["valid/sparse/coo_skeleton"].path
    start = ptfmt.open(skeleton.read_bytes())["x"].indices.storage.file_offset
    data = bytearray(skeleton.read_bytes())
    data[start : start + 32] = np.array(indices, "<i8").tobytes()
    assert ptfmt.check(data).ok
    assert ptfmt.check(data, torch_version="2.16").ok != is_refused


def test_it_says_what_a_file_is_instead():
    arrays = io.BytesIO()
    np.savez(arrays, x=np.zeros(100_000))
    assert places(ptfmt.check(arrays.getvalue())) == [("format", "npz")]
    packed = gzip.compress(BY_NAME["valid/dense/vector"].path.read_bytes())
    assert places(ptfmt.check(packed)) == [("format", "a wrapper")]
    assert "git lfs pull" in str(ptfmt.check(b"version https://git-lfs.github.com/spec/v1\n"))


def test_a_small_file_cannot_ask_for_much_work():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"]" * 100_000 + b".")
        archive.writestr("archive/version", "3")
    with pytest.raises(ptfmt.LimitError, match="steps"):
        ptfmt.check(file.getvalue(), limits=ptfmt.Limits(steps=1000))


def test_any_kind_of_input(tmp_path):
    data = BY_NAME["valid/dense/vector"].path.read_bytes()
    assert ptfmt.check(data).ok
    assert ptfmt.check(io.BytesIO(data)).ok
    assert places(ptfmt.check(tmp_path)) == [("format", "a folder")]
    with pytest.raises(FileNotFoundError):
        ptfmt.check(tmp_path / "absent.pt")


@pytest.mark.parametrize("version", ["latest", "2", "1.12", 2.1])
def test_a_bad_version_is_refused(version):
    with pytest.raises(ptfmt.UnsupportedError):
        check("valid/dense/vector", torch_version=version)


def test_limits_apply():
    with pytest.raises(ptfmt.LimitError, match=r"vector\.pt.*opcodes"):
        check("valid/dense/vector", limits=ptfmt.Limits(opcodes=10))
    with pytest.raises(ptfmt.LimitError, match="dimensions"):  # not "torch refuses this"
        check("valid/dense/vector", limits=ptfmt.Limits(dimensions=0))


@pytest.mark.slow
def test_damage_gives_an_answer_or_an_error_of_ours():
    chance = random.Random(0)
    answers = set()
    for case in CASES:
        data = bytearray(case.path.read_bytes())
        for _ in range(3 if 0 < len(data) < 4000 else 0):
            reach = chance.choice([len(data), min(len(data), 500)])  # The pickle comes first.
            data[chance.randrange(reach)] = chance.choice(b"\0\1\2\xffKN()]}Rbt\x85\x86h")
            try:
                answers.add(ptfmt.check(bytes(data)).ok)
            except ptfmt.LimitError:
                answers.add(None)
    assert answers >= {True, False}


def test_it_is_imported_on_first_use_and_needs_no_torch():
    script = """import sys, ptfmt
assert 'ptfmt._torch_check' not in sys.modules and 'check' in dir(ptfmt)
assert ptfmt.check(sys.argv[1]).ok and 'torch' not in sys.modules"""
    path = BY_NAME["valid/dense/vector"].path
    subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, check=True, timeout=120)


def test_the_command(capsys):
    def run(name, *words):
        return main(["check", str(BY_NAME[name].path), *words]), capsys.readouterr().out

    assert run("valid/containers/legacy") == (
        0,
        "torch 2.13 loads this with weights_only=True\n"
        "releases that load it as it is: 1.13 to 2.14\n",
    )
    assert run("valid/containers/legacy", "--torch-version", "2.16")[0] == 1
    assert run("valid/containers/legacy", "--torch-version", "newest")[0] == 2
    status, text = run("valid/marks/dynamic")
    assert (status, text.splitlines()[2]) == (1, "      import torch._dynamo")
    report = json.loads(run("valid/marks/dynamic", "--json")[1])
    assert (report["ok"], report["cure"]) == (False, "import torch._dynamo")
    assert report["problems"][0]["name"] == "torch._dynamo.decorators._DimRange"
