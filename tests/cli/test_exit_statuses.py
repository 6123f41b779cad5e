"""The exit status in each situation that the command reference gives one for."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfmt
from ptfmt._cli import main
from tests.support.cases import ROOT

CASE = "valid/views/transposed"
STATUSES = {
    0: [
        "--version",
        "verify sound.pt",
        "diff sound.pt sound.pt",
        "stats sound.pt --nonfinite",
        "repack sound.pt out.pt --salvage",
        "finalize sound.pt",
        "check with_set.pt",
        "dump sound.pt",
        f"conformance --case {CASE}",
    ],
    1: [
        "verify damaged.pt",
        "verify blank.pt",
        "diff sound.pt nan.pt",
        "diff blank.pt blank.pt",
        "stats nan.pt --nonfinite",
        "repack damaged.pt out.pt --salvage",
        "finalize blank.pt",
        "check with_set.pt --torch-version 2.4",
        "dump damaged.pt",
    ],
    2: [
        "no-such-command",
        "ls sound.pt --no-such-flag",
        "show sound.pt no.such.name",
        "skeleton unbound.json out.pt",
    ],
    3: [
        "ls absent.pt",
        "ls text.pt",
        "convert sound.pt nan.pt",
        "repack sound.pt text.pt/out.pt",
    ],
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no second tensor to keep, a salvage would fail outright.
    layout = ptfmt.save({"w": np.ones(4, np.float32), "kept": np.ones(2, np.int8)}, "sound.pt")
    ptfmt.save({"w": np.full(4, np.nan, np.float32)}, "nan.pt")
    ptfmt.save({"set": {1}}, "with_set.pt")
    ptfmt.create({"w": ptfmt.empty((4,), "float32")}, "blank.pt")
    data = bytearray(Path("sound.pt").read_bytes())
    data[layout.tensors["w"].offset] ^= 1
    Path("damaged.pt").write_bytes(data)
    Path("text.pt").write_text("This is no checkpoint.")
    Path("unbound.json").write_text('{"tensors": {"w": {"shape": ["n"], "dtype": "float32"}}}')


@pytest.mark.parametrize(
    "line, status", [(line, status) for status, lines in STATUSES.items() for line in lines]
)
def test_a_command_line(cli, line, status):
    cli(*line.split(), status=status)


def test_a_reader_that_fails_a_case(cli):
    cli("conformance", "--case", CASE, "--reader", f"'{sys.executable}' -c pass {{}}", status=1)


class Interrupting(io.StringIO):
    def write(self, text):
        raise KeyboardInterrupt


def test_an_interrupt():
    with contextlib.redirect_stdout(Interrupting()):
        try:
            status = main(["ls", "sound.pt"])
        except KeyboardInterrupt:
            status = None  # Letting it through would stop the whole test run.
    assert status == 130


def test_a_closed_pipe(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "ptfmt", "ls", tmp_path / "sound.pt"]
    with open(writing, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, cwd=ROOT, timeout=120).returncode == 141
