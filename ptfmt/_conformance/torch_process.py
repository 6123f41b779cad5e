"""Asks a real torch about files, in child processes, since a bad file can crash it."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .description import Node

# This folder is imported under another name, so the interpreter needs only torch and numpy.
_BOOTSTRAP = """
import gc, sys, types
gc.disable()  # until torch is imported, which is much quicker without collections
sys.path = [folder for folder in sys.path if folder]
sys.modules["kit"] = kit = types.ModuleType("kit")
kit.__path__ = [sys.argv[1]]
from kit.torch_worker import serve
serve(sys.argv[2:])
"""
_START_TIMEOUT = 300


class NoTorchError(Exception):
    """The interpreter cannot import torch."""


class Torch:
    """The torch of one interpreter. It keeps a process for each set of extra imports."""

    def __init__(self, python: str = sys.executable, timeout: float = 60) -> None:
        self._python, self._timeout = python, timeout
        self._workers: dict[tuple[str, ...], subprocess.Popen[str]] = {}
        self.release = ""
        self._worker(())

    def __enter__(self) -> Torch:
        return self

    def __exit__(self, *exception: object) -> None:
        for imports in list(self._workers):
            self._stop(imports)

    def load(self, path: Path, imports: Sequence[str] = (), **request: object) -> Node:
        """The worker's reply, or {"crash": why} if it gave none."""
        key = tuple(imports)
        worker = self._worker(key)
        print(json.dumps({"path": str(path), **request}), file=worker.stdin, flush=True)
        reply = _read_reply(worker, self._timeout)
        if reply:
            return reply
        return {"loaded": False, "crash": f"torch ended with status {self._stop(key)}"}

    def _worker(self, imports: tuple[str, ...]) -> subprocess.Popen[str]:
        if imports not in self._workers:
            if not shutil.which(self._python):
                raise NoTorchError(f"{self._python} is not a program that can be run")
            worker = subprocess.Popen(
                [self._python, "-c", _BOOTSTRAP, str(Path(__file__).parent), *imports],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            self._workers[imports] = worker
            greeting = _read_reply(worker, _START_TIMEOUT)
            if not greeting:
                self._stop(imports)
                raise NoTorchError(f"{self._python} cannot import torch and numpy")
            version = greeting["release"].partition("+")[0]  # without a build such as "+cpu"
            self.release = ".".join(version.split(".")[:3])
        return self._workers[imports]

    def _stop(self, imports: tuple[str, ...]) -> int:
        with self._workers.pop(imports) as worker, suppress(subprocess.TimeoutExpired):
            try:
                worker.wait(0.2)  # One that is dying should keep its own status.
            finally:
                worker.kill()
        return worker.returncode


def _read_reply(worker: subprocess.Popen[str], timeout: float) -> Node:
    assert worker.stdout is not None
    watchdog = threading.Timer(timeout, worker.kill)
    watchdog.start()
    try:
        line = worker.stdout.readline()
    finally:
        watchdog.cancel()
    reply: Node = json.loads(line) if line.endswith("\n") else {}
    return reply
