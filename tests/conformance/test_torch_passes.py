"""A live torch, in child processes: it passes the kit, and `check` foretells what it does."""

import json
import os
import runpy
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import ptfmt
from ptfmt._conformance import runner
from ptfmt._conformance.comparison import difference
from ptfmt._conformance.ptfmt_describer import describe_checkpoint
from ptfmt._conformance.torch_process import Torch
from ptfmt._torch_check import release_rules
from tests.support.alterations import ODD_ARGUMENTS, WRONG_ARGUMENTS, altered
from tests.support.cases import ROOT
from tests.support.conformance import BY_NAME, CASES, VALID, conformance, selecting

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def oracle():
    with Torch() as torch:
        yield torch


def disagreements(oracle, paths):
    """Only the restricted loader is used, and the oracle never runs TorchScript."""
    return [
        str(path)
        for path in paths
        if oracle.load(path, weights_only=True, describe=False)["loaded"]
        != ptfmt.check(path, torch_version=oracle.release).ok
    ]


def test_each_case_records_what_torch_does(oracle):
    """test_check.py holds `check` to those records."""
    observe = runpy.run_path(str(ROOT / "spec" / "observing.py"))["observe"]
    assert [c.name for c in CASES if observe(oracle, c.path, c.value) != c.torch] == []


def test_check_agrees_on_altered_arguments(oracle, tmp_path):
    paths = []
    for number, alteration in enumerate(WRONG_ARGUMENTS + ODD_ARGUMENTS):
        paths.append(tmp_path / f"{number}.pt")
        paths[-1].write_bytes(altered(*alteration))
    assert disagreements(oracle, paths) == []


def test_dump_agrees_on_the_attributes_of_every_kind(oracle, tmp_path):
    values, options = np.ones(2, np.float32), {"attrs": {"note": [1]}, "parameter": True}
    kinds = [
        ptfmt.SparseTensor([[0, 1]], values, (2,), requires_grad=True, **options),
        ptfmt.QuantizedTensor(values.astype(np.int8), 1.0, 0, **options),
        ptfmt.NestedTensor.from_arrays([values], **options),
        ptfmt.JaggedTensor.from_arrays([values], **options),
    ]
    ptfmt.save(kinds, tmp_path / "a.pt")
    theirs = oracle.load(tmp_path / "a.pt", weights_only=True)["value"]
    assert [len(node["details"]["attrs"]["items"]) for node in theirs["items"]] == [1] * 4
    with ptfmt.open(tmp_path / "a.pt") as checkpoint:
        assert difference(theirs, describe_checkpoint(checkpoint), strict=True) is None


@pytest.mark.needs("safetensors")
@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("content", ["zip", "safetensors"])
def test_check_agrees_where_torch_goes_by_the_name(torch, tmp_path, name, content):
    from safetensors.torch import save_file

    (torch.save if content == "zip" else save_file)({"x": torch.ones(2)}, tmp_path / name)
    try:
        loaded = "x" in torch.load(tmp_path / name, weights_only=True)
    except Exception:
        loaded = False
    assert ptfmt.check(tmp_path / name).ok == loaded


@pytest.mark.corpus
def test_check_agrees_on_the_whole_corpus(oracle, corpus):
    public = json.loads((corpus / "public" / "expected.json").read_bytes())
    paths = [corpus / "public" / name for name in public]
    releases = (path for path in (corpus / "releases").rglob("*") if path.is_file())
    assert len(paths) > 100
    assert disagreements(oracle, [*paths, *releases]) == []


def test_torch_passes_with_exactly_its_listed_departures(oracle):
    results = [result for suite in runner.run_torch(oracle, CASES) for result in suite.results]
    assert [(result.case.name, result.note) for result in results if not result.passed] == []
    needed = {result.departure for result in results if result.departure}
    assert needed == {entry["reason"] for entry in runner.departures(oracle.release)}


def test_the_matrix_script_counts_and_fails_on_a_surprise(oracle, capsys, monkeypatch):
    main = runpy.run_path(str(ROOT / "spec" / "release_matrix.py"))["main"]
    chosen = [BY_NAME["valid/dense/vector"], BY_NAME["invalid/containers/storage_crc"]]
    monkeypatch.setitem(main.__globals__, "Torch", lambda python: nullcontext(oracle))
    monkeypatch.setitem(main.__globals__, "find_cases", lambda: chosen)
    monkeypatch.setattr(runner, "departures", lambda release: [])
    (surprise,) = main([sys.executable]).splitlines()
    assert "wrong invalid/containers/storage_crc" in surprise
    printed = capsys.readouterr().out
    assert "| `dense` right | 1 | 1 |\n" in printed
    assert "| **Invalid: accepted** | 1 | 1 |\n" in printed


def test_the_command_fails_on_a_departure_that_is_not_listed(oracle, capsys, monkeypatch):
    monkeypatch.setattr("ptfmt._cli.conformance.Torch", lambda python, timeout: nullcontext(oracle))
    monkeypatch.setattr(runner, "departures", lambda release: [])
    name = "invalid/containers/storage_crc"
    status, entries = conformance(capsys, "--torch", *selecting(name))
    assert (status, entries[name]["verdict"]) == (1, "wrong")


def test_a_torch_that_hangs_fails_that_file_only(oracle, monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "silent.pt")
    monkeypatch.setattr(oracle, "_timeout", 0.5)
    assert "crash" in oracle.load(tmp_path / "silent.pt", weights_only=True)
    monkeypatch.undo()
    assert oracle.load(BY_NAME["valid/dense/vector"].path, weights_only=True)["loaded"]


# Each cure runs against the allow-list that `import torch` leaves.
_TRY_CURES = """
import json, sys, warnings, torch
import ptfmt._conformance.example_classes
from torch import serialization, _weights_only_unpickler
warnings.simplefilter("ignore")
usual = serialization.get_safe_globals()
names = [g[1] if isinstance(g, tuple) else f"{g.__module__}.{g.__qualname__}" for g in usual]
print(json.dumps([*names, *_weights_only_unpickler._get_allowed_globals()]))
for path, cure in json.load(sys.stdin):
    serialization.clear_safe_globals()
    serialization.add_safe_globals(usual)
    exec(cure, {"torch": torch})
    torch.load(path, weights_only=True)
"""


def test_the_cures_cure_and_the_table_is_torchs_allow_list(oracle):
    cases = [case for case in VALID if not case.matches("npu_tensor")]  # It needs torch_npu.
    answers = {case.path: ptfmt.check(case.path, torch_version=oracle.release) for case in cases}
    cures = [[str(path), a.cure] for path, a in answers.items() if "safe_globals" in (a.cure or "")]
    assert len(cures) > 10
    command = [sys.executable, "-c", _TRY_CURES]
    allowed = subprocess.check_output(command, input=json.dumps(cures).encode(), cwd=ROOT)
    release = release_rules.release_number(oracle.release)
    in_force = {
        need: release_rules.rule_in_force(need, release)
        for need in release_rules.RULE_FOR
        if "." in need
    }
    assert {need for need, rule in in_force.items() if rule and not rule.module} == set(
        json.loads(allowed)
    )
