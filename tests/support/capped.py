"""Reading files in child processes under caps, and saying what each cost.

Run as a program, this takes "operation path" lines and forks once for each, so that a crash or
a runaway ends only that child. CPU time is bounded, not wall time, since machines are shared.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

from .cases import ROOT

_KILL_SECONDS = 10
_KILL_BYTES = 2 << 30


class Cost(NamedTuple):
    outcome: str  # "ok", the name of an exception's class, or "signal N"
    message: str
    seconds: float
    mib: float


@contextlib.contextmanager
def server(*flags):
    """Gives a function from an operation and a path to their `Cost`."""
    if not hasattr(os, "wait4"):
        import pytest  # It would add to the memory of every child.

        pytest.skip("needs fork")
    command = [sys.executable, *flags, "-m", "tests.support.capped"]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as child:

        def measure(operation, path):
            print(operation, path, file=child.stdin, flush=True)
            return Cost(*json.loads(child.stdout.readline()))

        yield measure


def _list(path):
    with ptfmt.open(path) as opened:
        return [repr(tensor) for tensor in opened.values()]


def _resave(path):
    with ptfmt.open(path) as opened:
        ptfmt.save(opened.tree, io.BytesIO(), allow_globals=opened.foreign_globals)


def _verify(path):
    for problem in ptfmt.verify(path).problems:
        raise problem


def _attempt(operation, path):
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (_KILL_SECONDS, _KILL_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_KILL_BYTES, _KILL_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        {"load": ptfmt.load, "open": _list, "save": _resave, "verify": _verify}[operation](path)
    except Exception as error:
        return type(error).__name__, str(error)[:1000]
    return "ok", ""


def _serve():
    for line in sys.stdin:
        reader, writer = os.pipe()
        child = os.fork()
        if not child:
            os.write(writer, json.dumps(_attempt(*line.rstrip("\n").split(" ", 1))).encode())
            os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            reply = pipe.read()
        _, status, usage = os.wait4(child, 0)
        outcome = json.loads(reply) if reply else [f"signal {status & 127}", ""]
        mib = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
        print(json.dumps([*outcome, usage.ru_utime + usage.ru_stime, mib]), flush=True)


if __name__ == "__main__":
    import ptfmt

    _serve()
