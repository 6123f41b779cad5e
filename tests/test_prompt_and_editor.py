"""What helps at a prompt and in an editor: types, completions, and errors that point the way."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ptfmt
from tests.support.cases import ROOT
from tests.support.saving import saved

W = np.arange(6, dtype=np.float32).reshape(2, 3)

# A line that ends in "# slip" must be reported, and no other.
SCRIPT = """
from pathlib import Path

import numpy as np

import ptfmt
from ptfmt import lazy

state = ptfmt.load(Path("model.pt"), map_location="cpu")
state["w"][:] = 0
layout = ptfmt.save(state, "edited.pt")
offset: int = layout.tensors["w"].offset

with ptfmt.open("model.pt") as ck:
    total: float = float(ck["w"].numpy().sum()) + float(ck["w"][0, 0]) + ck["w"][1:].mean()
    sizes: dict[str, int] = {name: tensor.nbytes for name, tensor in ck.items()}
    rows: int = len(ck["w"]) + ck["w"].shape[0] + np.asarray(ck["w"]).ndim
    ck.tree["w"] = lazy.astype(lazy.concatenate([ck["w"], ck["w"]]), "bf16")
    epoch: int = ck.tree["epoch"]
    for tensor in ck.values():
        if isinstance(tensor, ptfmt.SparseTensor):
            tensor.to_dense().sum()
            tensor.to_dens()  # slip
    ck["w"].nmupy()  # slip
    ck["w"][0].mena()  # slip
    ck["w"].astype("float16")  # slip
    ck["w"] * 2  # slip
    ck[0]  # slip
    [t.shpae for t in ck.values()]  # slip
    [t.shpae for _, t in ck.items()]  # slip

with ptfmt.open("big.pt", "r+") as ck:
    ck["w"] = np.ones(3)
    ck["w"][0] = 1.5

files: list[str] = ptfmt.convert("a.pt", "b.safetensors", exclude="optimizer").files
same: bool = ptfmt.diff("a.pt", "b.pt").same
ptfmt.open("model.pt", "w")  # slip
ptfmt.lod("model.pt")  # slip
ptfmt.load("model.pt", nmap=True)  # slip
ptfmt.save("model.pt", 3)  # slip
ptfmt.verify("model.pt").okay  # slip
"""


@pytest.fixture
def ck():
    with ptfmt.open(saved({"head.weight": W, "head.bias": W[0].copy(), "body": W + 1})) as opened:
        yield opened


@pytest.mark.needs("mypy")
def test_mypy_finds_the_slips_in_a_users_script_and_nothing_else(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", "script.py"]
    environment = {**os.environ, "MYPYPATH": str(ROOT)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    errors = [line.split(":")[:2] for line in result.stdout.splitlines() if ": error:" in line]
    lines = enumerate(SCRIPT.splitlines(), 1)
    slips = {("script.py", str(number)) for number, line in lines if line.endswith("# slip")}
    assert set(map(tuple, errors)) == slips, result.stdout


@pytest.mark.needs("IPython")
def test_ipython_completes_a_name(ck):
    from IPython.core.completer import IPCompleter, provisionalcompleter

    completer = IPCompleter(namespace={"ck": ck}, use_jedi=False)
    with provisionalcompleter():
        found = {completion.text for completion in completer.completions('ck["he', 6)}
    assert found == {"head.weight", "head.bias"}


def test_a_mistyped_name_suggests_the_nearest(ck):
    with pytest.raises(KeyError, match=r"'head\.wieght'.*did you mean 'head\.weight'") as caught:
        ck["head.wieght"]
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args == ("head.wieght",)
    assert ck.get("head.wieght") is None


@pytest.mark.parametrize(
    ("name", "function"), [("T", "transpose"), ("astype", "astype"), ("view", "reshape")]
)
def test_a_member_of_an_array_points_to_numpy_and_lazy(ck, name, function):
    with pytest.raises(AttributeError, match=rf"\.numpy\(\).*ptfmt\.lazy\.{function}"):
        getattr(ck["body"], name)
    assert hasattr(ptfmt.lazy, function) and name not in dir(ck["body"])


@pytest.mark.parametrize("expression", ["t * 2", "0.5 * t", "t - t", "-t", "t > 0", "t @ t"])
def test_so_does_arithmetic(ck, expression):
    with pytest.raises(TypeError, match=r"\.numpy\(\).*ptfmt\.lazy\.elementwise"):
        eval(expression, {"t": ck["body"]})


def test_numpy_itself_still_reads_a_tensor(ck):
    t = ck["head.weight"]
    assert np.array_equal(t * W, W * W) and np.array_equal(t * np.float64(2), W * 2)
    assert np.sum(t) == 15 and np.array_equal(np.transpose(t), W.T)
