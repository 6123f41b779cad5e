"""The files of a skeleton's journal. What their text means is the concern of `_filling/`.

`model.pt.journal/` holds numbered folders, of which only the highest counts. Each is made whole
and then renamed into place, so when several processes start a journal at once, exactly one wins.
Only names that ptfmt gives are ever removed.

A writer adds the name of its log to the *bell* whenever it has added to that log. The bell's own
name has the journal's token and state. So one `stat` tells a handle that its journal is still
there, that it is not being sealed, and whether there is news.
"""

from __future__ import annotations

import contextlib
import enum
import os
import re
import stat
import threading
from collections.abc import Iterator
from typing import BinaryIO

from .forks import new_token
from .in_place import AbsentIsFine, names_in, remove_if_empty, status_of, sync_data
from .names import is_staging, staging_name
from .replacing import remove_file, replace_file
from .sink import sync_folder, write_fully
from .source import open_descriptor

SUFFIX = ".journal"
_HEADER = "header.json"
_NUMBERED = re.compile(r"[1-9][0-9]{0,17}")
_LOG = re.compile(r"[0-9a-f]{16}\.log")
_OURS = re.compile(r"[0-9a-f]{16}\.(log|busy|open|sealing)|patch\.json|sealing|lock")
_MAX_CLAIMS = 4  # attempts at a free log, before a new one is begun


class State(enum.Enum):
    OPEN = "open"
    SEALING = "sealing"
    GONE = "gone"  # The skeleton was finalized or replaced.


class JournalFolder:
    """One numbered folder."""

    def __init__(self, skeleton: str, number: int) -> None:
        self.skeleton = skeleton
        self.number = number  # 0 stands for no journal
        self.path = os.path.join(skeleton + SUFFIX, str(number))

    @staticmethod
    def latest(skeleton: str) -> JournalFolder:
        numbers = map(int, filter(_NUMBERED.fullmatch, names_in(skeleton + SUFFIX)))
        return JournalFolder(skeleton, max(numbers, default=0))

    def supersede(self, header: bytes, token: str, state: State, log: bytes, like: str) -> None:
        """Start the next journal and remove this one. Another process may get there first."""
        files = {_HEADER: header, f"{token}.{state.value}": f"{token}.log\n".encode()}
        if log:
            files[f"{token}.log"] = log
        root = self.skeleton + SUFFIX
        staging = os.path.join(root, staging_name())
        # A CRC gives a short fill away, so the logs are no more open than the file `like` is.
        mode = os.stat(like).st_mode & 0o066
        searchable = (mode & 0o044) >> 2  # whoever may read the folder may also enter it
        try:
            os.makedirs(staging, 0o700 | mode | searchable)
            for name, data in files.items():
                _append(os.path.join(staging, name), data)
            sync_folder(staging)
            os.rename(staging, JournalFolder(self.skeleton, self.number + 1).path)
        except BaseException as error:
            _remove_folder(staging)
            has_lost = (
                isinstance(error, OSError) and self.latest(self.skeleton).number > self.number
            )
            if not has_lost:
                remove_if_empty(root)
                raise
        sync_folder(root)
        sync_folder(os.path.dirname(root))
        for name in filter(_NUMBERED.fullmatch, names_in(root)):
            if int(name) <= self.number:
                _remove_folder(os.path.join(root, name))

    # Reading.

    def names(self) -> list[str]:
        return names_in(self.path)

    def logs(self) -> list[str]:
        return list(filter(_LOG.fullmatch, self.names()))

    def header(self, max_bytes: int) -> bytes | None:
        return self.read(_HEADER, max_bytes) if self.number else None

    def read(self, name: str, max_bytes: int, start: int = 0) -> bytes | None:
        """Some of one of the files, or None if it is not there."""
        file = self._open(name)
        if file is None:
            return None
        with file:
            file.seek(start)
            return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))

    def lines(self, log: str, start: int) -> Iterator[bytes]:
        """The whole lines from `start` on. The last may still be being written."""
        file = self._open(log)
        if file is not None:
            with file:
                file.seek(start)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    yield line

    def _open(self, name: str) -> BinaryIO | None:
        with AbsentIsFine():
            flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # it could be a pipe
            descriptor = open_descriptor(os.path.join(self.path, name), flags)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                return open(descriptor, "rb")
            os.close(descriptor)
        return None

    def survey(self, token: str) -> tuple[State, list[str]]:
        """The state of the journal that has `token`, and its logs."""
        names = self.names()
        for state in (State.OPEN, State.SEALING):
            if f"{token}.{state.value}" in names:
                return state, list(filter(_LOG.fullmatch, names))
        return State.GONE, []

    # The bell.

    def bell_size(self, token: str) -> int | None:
        """None unless the journal is open."""
        status = status_of(f"{self.path}{os.sep}{token}.open")
        return None if status is None else status.st_size

    def logs_in_bell(self, token: str, start: int, stop: int) -> list[str]:
        text = self.read(f"{token}.open", stop - start, start) or b""
        names = list(dict.fromkeys(text.decode("latin-1").split()))
        # Machines that ring at once may write over each other.
        return names if names and all(map(_LOG.fullmatch, names)) else self.logs()

    def ring(self, token: str, log: str) -> bool:
        """False unless the journal is open."""
        with AbsentIsFine():
            path = os.path.join(self.path, f"{token}.open")
            descriptor = open_descriptor(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, f"{log}\n".encode())
            finally:
                os.close(descriptor)
            return True
        return False

    def switch(self, token: str, old: State, new: State) -> None:
        """Change the state, if it is `old`."""
        before, after = (os.path.join(self.path, f"{token}.{state.value}") for state in (old, new))
        with AbsentIsFine():
            replace_file(before, after)
            sync_folder(self.path)

    # Writing.

    def append(self, data: bytes) -> str:
        """Add lines to a log, durably, and give its name.

        Writers take turns with the logs, so there are about as many as ever wrote at once. One that
        may end in a torn line stays marked as busy.
        """
        log = self._claim_log()
        if _append(os.path.join(self.path, log), data) == 0:
            sync_folder(self.path)
        with AbsentIsFine():  # The journal may have ended meanwhile.
            remove_file(self._mark_of(log))
        return log

    def _claim_log(self) -> str:
        """Of all who try to create a log's mark, one succeeds. On Windows, two can remove one."""
        names = set(self.names())
        logs = sorted(filter(_LOG.fullmatch, names))
        free = [log for log in logs if log.replace(".log", ".busy") not in names]
        first = int(new_token(), 16) % max(len(free), 1)  # so that ranks try different ones
        for log in (free[first:] + free[:first])[:_MAX_CLAIMS]:
            # Windows refuses access to a file that is on its way out.
            with contextlib.suppress(FileExistsError, PermissionError):
                return self._claim(log)
        return self._claim(f"{new_token()}.log")

    def _claim(self, log: str) -> str:
        os.close(open_descriptor(self._mark_of(log), os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        return log

    def _mark_of(self, log: str) -> str:
        return os.path.join(self.path, log.replace(".log", ".busy"))

    def end(self) -> None:
        """From now on there is no journal, whatever is left of its files."""
        _remove_files(self.path)


def remove_journal(skeleton: str) -> None:
    """Remove all that ptfmt keeps beside a file. The current journal is removed last."""
    root = skeleton + SUFFIX
    names = names_in(root)
    numbered = sorted(filter(_NUMBERED.fullmatch, names), key=int)
    for name in [*filter(is_staging, names), *numbered]:
        _remove_folder(os.path.join(root, name))
    remove_if_empty(root)


def _append(path: str, data: bytes) -> int:
    """Gives the size that the file had."""
    descriptor = open_descriptor(path, os.O_WRONLY | os.O_CREAT)
    try:
        size = os.fstat(descriptor).st_size
        write_fully(descriptor, size, data, threading.Lock())
        sync_data(descriptor)
    finally:
        os.close(descriptor)
    return size


def _remove_files(folder: str) -> None:
    # The header goes first: without it, what a crash leaves is no journal.
    for name in [_HEADER, *filter(_OURS.fullmatch, names_in(folder))]:
        with AbsentIsFine():
            remove_file(os.path.join(folder, name))


def _remove_folder(folder: str) -> None:
    if not os.path.islink(folder):
        _remove_files(folder)
        remove_if_empty(folder)
