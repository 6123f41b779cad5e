"""The fallbacks that Windows and Pyodide need, run here by taking away what they lack."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ptfmt
from tests.support.cases import ROOT
from tests.support.marks import processes

LACKS = {
    "positioned reads and writes": "remove('pread', 'preadv', 'pwrite', 'pwritev')",
    "mmap": "block('mmap')",
    "posix_fallocate": "remove('posix_fallocate', 'fdatasync')",
    "threads": "import threading; threading.Thread.start = cannot_start",
    "zlib-ng": "block('zlib_ng')",
    "other POSIX calls": (
        "block('fcntl', 'resource'); remove('chown', 'getxattr', 'setxattr', 'sched_getaffinity', "
        "'O_NONBLOCK', 'fork', 'register_at_fork', 'geteuid')"
    ),
}

PROGRAM = """
import os, sys, zipfile
import numpy as np

def remove(*names):
    for name in names:
        vars(os).pop(name, None)

def block(*modules):
    sys.modules.update(dict.fromkeys(modules))

def cannot_start(thread):
    raise RuntimeError("can't start new thread")

exec(sys.argv[1])
import ptfmt
from tests.support.samples import FIXTURES, MODEL, SAMPLES, STATE

def same(found, expected):
    assert all(np.array_equal(found[name], array) for name, array in expected.items())

for label, file in SAMPLES.items():
    with open("sample", "wb") as copy:
        copy.write(file)
    for mmap in (False, True):
        same(ptfmt.load("sample", mmap=mmap), {} if label == "tar" else STATE)
    assert ptfmt.verify("sample").ok
same(ptfmt.load(FIXTURES / "distributed"), STATE)

state = {"large": np.arange(5_000_000, dtype=np.int32).reshape(-1, 1000), **STATE}
for _ in ("new", "replacing"):
    ptfmt.save(state, "model.pt")
assert zipfile.ZipFile("model.pt").testzip() is None
same(ptfmt.load("model.pt"), state)
with open("model.pt", "rb") as file:
    same(ptfmt.load(file, mmap=True), state)
with ptfmt.open("model.pt") as opened:
    assert np.array_equal(opened["large"][7:900, 3], state["large"][7:900, 3])
    with open("copy.pt", "wb") as file:
        ptfmt.save(opened.tree, file, skip_data=True)
with ptfmt.Writer("written.pt") as writer:
    writer["large"] = state["large"]
same(ptfmt.load("written.pt"), {"large": state["large"]})

blank = {name: ptfmt.empty(array.shape, array.dtype) for name, array in state.items()}
ptfmt.create(blank, "filled.pt", name="model", preallocate=True)
with ptfmt.open("filled.pt", "r+") as skeleton:
    skeleton["large"], skeleton["b"] = state["large"], state["b"]
    for column in range(3):
        skeleton["w"][:, column] = state["w"][:, column]
ptfmt.finalize("filled.pt")
with open("filled.pt", "rb") as filled, open("model.pt", "rb") as plain:
    assert filled.read() == plain.read()
"""


SYSTEMS = {
    "Windows": ["positioned reads and writes", "posix_fallocate", "other POSIX calls"],
    "Pyodide": ["mmap", "threads", "zlib-ng"],
    "the barest": list(LACKS),
}


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@processes
def test_everything_works_with_only_the_calls_of(system, tmp_path):
    setup = "\n".join(LACKS[lack] for lack in SYSTEMS[system])
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run(
        [sys.executable, "-c", PROGRAM, setup], cwd=tmp_path, env=environment, check=True
    )
    for path in tmp_path.iterdir():
        path.unlink()


def test_an_npz_does_not_tell_which_system_wrote_it(tmp_path, monkeypatch):
    files = set()
    for system in "linux", "win32":
        monkeypatch.setattr("zipfile.sys", SimpleNamespace(**vars(sys) | {"platform": system}))
        ptfmt.convert({"w": np.ones(3)}, tmp_path / "model.npz")
        files.add((tmp_path / "model.npz").read_bytes())
    assert len(files) == 1
