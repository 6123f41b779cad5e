"""Machines that have no wheel for ml_dtypes or for zlib-ng."""

import pytest

from tests.support.cases import ROOT
from tests.support.marks import processes
from tests.support.processes import run_python

PROGRAM = """
import sys
sys.modules["ml_dtypes"] = None

import numpy as np
import ptfmt
from ptfmt import lazy
from ptfmt._cli import main
from ptfmt._conformance.cases import find_cases
from ptfmt._conformance.runner import run_ptfmt

def command(line):
    assert main(line.split()) == 0, line

def refused(attempt):
    try:
        attempt()
    except ptfmt.UnsupportedError as error:
        return "pip install 'ml_dtypes" in str(error) and ".raw()" in str(error)

# In torch, 1 and -2 have these bits.
BITS = {"bfloat16": [0x3F80, 0xC000], "float8_e4m3fn": [0x38, 0xC0]}
octets = ptfmt.Storage.from_array(np.uint8(BITS["float8_e4m3fn"]), typed=False)
float8 = ptfmt.Tensor.from_storage(octets, "float8_e4m3fn", 2)
rounded = lazy.astype(np.float32([1, -2]), "bfloat16")
ptfmt.save({"bfloat16": rounded, "float8_e4m3fn": float8}, "model.pt")
with ptfmt.open("model.pt") as checkpoint:
    ptfmt.create({name: ptfmt.empty(2, name) for name in BITS}, "filled.pt", name="model")
    with ptfmt.open("filled.pt", "r+") as skeleton:
        for name, tensor in checkpoint.items():
            assert tensor.raw().tolist() == BITS[name] and name in repr(tensor)
            assert refused(tensor.numpy) and refused(lambda: tensor[0])
            skeleton[name] = tensor
    ptfmt.finalize("filled.pt")
    ptfmt.save(checkpoint.tree, "copy.pt", name="model")
    assert lazy.astype(checkpoint["bfloat16"], "float32").numpy().tolist() == [1, -2]
assert open("model.pt", "rb").read() == open("copy.pt", "rb").read()
assert open("model.pt", "rb").read() == open("filled.pt", "rb").read()
assert refused(lambda: ptfmt.load("model.pt"))
pairs = ptfmt.Storage.from_array(np.uint8([0x21]), typed=False)
assert refused(ptfmt.Tensor.from_storage(pairs, "float4_e2m1fn_x2", 1).unpack)

for name in "ls", "info", "show", "verify", "check":
    command(f"{name} model.pt")
command("convert model.pt model.safetensors")
command("convert model.safetensors back.pt")
command("repack back.pt repacked.pt")
command("diff model.pt repacked.pt")
assert ptfmt.open("repacked.pt")["bfloat16"].raw().tolist() == BITS["bfloat16"]

suites = run_ptfmt(find_cases((), ["*bfloat16*"]))
misses = [result for suite in suites for result in suite.results if not result.correct]
assert misses and all(m.verdict == "refused" and "ml_dtypes" in m.note for m in misses), misses
"""


@processes
def test_without_ml_dtypes_only_arrays_of_its_types_are_refused(tmp_path):
    run_python("-c", PROGRAM, cwd=tmp_path)


def test_zlib_ng_is_asked_for_only_where_it_has_wheels():
    from packaging.requirements import Requirement

    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    (marker,) = [r.marker for r in map(Requirement, project["dependencies"]) if r.name == "zlib-ng"]

    def is_asked_for(version, system, machine):
        python = {"platform_python_implementation": "CPython", "python_version": version}
        return marker.evaluate({**python, "sys_platform": system, "platform_machine": machine})

    for version in "3.10", "3.14", "3.15":
        assert is_asked_for(version, "linux", "aarch64") and is_asked_for(version, "win32", "AMD64")
        assert not is_asked_for(version, "linux", "i686")
        assert not is_asked_for(version, "emscripten", "wasm32")
    assert not is_asked_for("3.16", "linux", "x86_64")
