"""Running a program under test, so that whatever it does costs one case and no more."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from .cases import Case
from .description import VERSION
from .verdicts import Crashed, Refused

# The longest expected description is a few hundred times shorter.
_MAX_OUTPUT = 16 << 20


class Program:
    """A command line with placeholders. It is split as a shell would, and run without one.

    A program refuses by printing `{"refused": "why"}`. With `status_refuses`, so does an exit
    status of 1, which is also what most languages give for a crash.
    """

    def __init__(
        self, command: str, placeholder: str, timeout: float, *, status_refuses: bool = True
    ) -> None:
        self._status_refuses = status_refuses
        self._words = shlex.split(command, posix=os.name != "nt")
        self._timeout = timeout
        if placeholder not in command:
            raise ValueError(f"the command needs {placeholder} where the file's path goes")
        if not shutil.which(self._words[0]):
            raise ValueError(f"{self._words[0]} is not a program that can be run")

    def read(self, case: Case) -> object:
        """The value that the program prints for the case."""
        output = self._run({"": case.path})
        try:
            printed = json.loads(output)
        except (ValueError, RecursionError):
            raise Crashed(f"printed {output[:60]!r}, which is not JSON") from None
        if not isinstance(printed, dict) or printed.get("version") != VERSION:
            raise Crashed(f'printed JSON that is not an object with "version": {VERSION}')
        return printed.get("value")

    def write(self, case: Case, target: Path) -> None:
        self._run({"in": case.path, "json": case.path.with_suffix(".json"), "out": target})

    def _run(self, paths: dict[str, Path]) -> bytes:
        words = [
            re.sub(r"\{(\w*)\}", lambda found: str(paths.get(found[1], found[0])), word)
            for word in self._words
        ]
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise Crashed(f"did not start: {error}") from None
        output, errors = _Capture(process, process.stdout), _Capture(process, process.stderr)
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise Crashed(f"gave no answer in {self._timeout:g} s") from None
        finally:
            _kill(process)
            process.wait()
        printed, complaint = output.finish(), errors.finish()
        if max(len(printed), len(complaint)) > _MAX_OUTPUT:
            raise Crashed(f"printed more than {_MAX_OUTPUT >> 20} MiB")
        last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2][:300]
        reason = _refusal_in(printed)
        if reason is not None and status in (0, 1):
            raise Refused(reason[:300])
        if status == 1 and self._status_refuses:
            raise Refused(last_line)
        if status:
            cause = f"ended with status {status}"
            if status == 1:
                cause += ' and printed no {"refused": "why"}'
            raise Crashed(f"{cause}: {last_line}" if last_line else cause)
        return printed


def _refusal_in(output: bytes) -> str | None:
    try:
        printed = json.loads(output)
    except (ValueError, RecursionError):
        return None
    is_refusal = isinstance(printed, dict) and "value" not in printed
    return printed["refused"] if is_refusal and isinstance(printed.get("refused"), str) else None


class _Capture(threading.Thread):
    """Reads one of a process's pipes, and ends the process if it writes too much."""

    def __init__(self, process: subprocess.Popen[bytes], pipe: IO[bytes] | None) -> None:
        super().__init__(daemon=True)
        self._process, self._pipe, self._data = process, pipe, b""
        self.start()

    def run(self) -> None:
        assert self._pipe is not None
        with self._pipe:
            self._data = self._pipe.read(_MAX_OUTPUT + 1)
            if len(self._data) > _MAX_OUTPUT:
                _kill(self._process)

    def finish(self) -> bytes:
        self.join(5)  # A detached child of the program could hold the pipe open for ever.
        return self._data


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End the program, and any that it started."""
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
