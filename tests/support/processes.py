"""Running test code in other processes."""

import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import pytest

import ptfmt

forks = pytest.mark.skipif(
    not hasattr(os, "fork") or sys.platform == "emscripten", reason="needs fork"
)


def in_child(work):
    """Run `work` in a forked process, and give that process's id."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # numpy's idle threads
        child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_python(*arguments, cwd):
    """The output of another interpreter, which imports the ptfmt that is under test."""
    environment = os.environ | {"PYTHONPATH": str(Path(ptfmt.__file__).parents[1])}
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=cwd, env=environment, text=True
    )
