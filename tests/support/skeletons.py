"""One small checkpoint, and ways to look at a skeleton of it and to interrupt its writers."""

import itertools
import os
import signal
from pathlib import Path

import numpy as np

import ptfmt

from .processes import in_child, status_of
from .saving import saved

W = np.arange(1, 49, dtype=np.float32).reshape(6, 8)
B = np.arange(7, 12)
DATA = {"w": W, "b": B, "step": 3}
BLANK = {"w": ptfmt.empty(W.shape, W.dtype), "b": ptfmt.empty(B.shape, B.dtype), "step": 3}

CHANGING_CALLS = (
    *("open", "fsync", "fdatasync", "mkdir", "rename", "replace", "unlink", "rmdir", "link"),
    "pwrite" if hasattr(os, "pwrite") else "write",
)


def plain(obj=DATA):
    """The bytes of a plain save to "model.pt", which the tests of `save` hold to torch's."""
    return saved(obj, name="model")


def folder_of(path):
    return Path(f"{path}.partial")


def file_of(path):
    """Where the bytes are while it is being filled."""
    inside = folder_of(path) / Path(path).name
    return inside if inside.exists() else Path(path)


def journal_of(path):
    if folder_of(path).exists():
        return folder_of(path) / f"{Path(path).name}.journal"
    return Path(f"{path}.journal")


def write_at(file, offset, data):
    with open(file, "r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def logs_of(path):
    return sorted(journal_of(path).glob("*/*.log"))


def lines_of(path, kind):
    lines = [line for log in logs_of(path) for line in log.read_text().splitlines()]
    return [line for line in lines if line.split()[3] == kind]


def fill(path, name, index=..., data=DATA):
    with ptfmt.open(path, "r+") as ck:
        ck[name][index] = data[name][index]


def missing(path):
    with ptfmt.open(path, "r+" if folder_of(path).exists() else "r") as ck:
        return ck.missing()


def resume(path, data=DATA):
    """What a restarted job does: it trusts `is_filled`, and writes only the other rows."""
    with ptfmt.open(path, "r+") as ck:
        for name in ck.missing():
            for row in range(len(ck[name])):
                if not ck[name].is_filled(row):
                    ck[name][row] = data[name][row]
    ptfmt.finalize(path)


def assert_sealed(path, obj=DATA):
    assert path.read_bytes() == plain(obj)
    assert not journal_of(path).exists() and not folder_of(path).exists()


def killed_at(step, work):
    """Run `work` in a process that is killed at its `step`th change to the file system.

    If that is a write, half of it is done first. False if `work` had fewer steps.
    """
    steps = itertools.count()

    def fatal(name, real):
        def call(*args, **keywords):
            if (name != "open" or args[1] & os.O_CREAT) and next(steps) == step:
                if name == "pwrite":
                    real(args[0], args[1][: len(args[1]) // 2], args[2])
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **keywords)

        return call

    def doomed():
        for name in filter(lambda name: hasattr(os, name), CHANGING_CALLS):
            setattr(os, name, fatal(name, getattr(os, name)))
        work()

    status = status_of(in_child(doomed))
    assert status in (0, -signal.SIGKILL)
    return status != 0
