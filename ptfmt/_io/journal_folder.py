"""The files of a skeleton's journal. What is in them is `skeleton/`'s concern.

`model.pt.journal/` holds numbered folders, of which only the highest counts. Each is made whole
and then renamed into place, so when several processes start a journal at once, exactly one wins.
Nothing here needs a lock, and only names that ptfmt gives are ever removed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import threading

from .in_place import sync_data
from .replacing import remove_file
from .sink import sync_folder, write_fully
from .source import FileSource, open_descriptor

SUFFIX = ".journal"
FIRST_LOG = f"{0:016x}.log"  # the one that a journal may be started with
_HEADER, _PATCH, _SEALING = "header.json", "patch.json", "sealing"
_NUMBERED = re.compile(r"[1-9][0-9]{0,17}")
_DRAFT = re.compile(r"[0-9a-f]{16}\.tmp")
_LOG = re.compile(r"[0-9a-f]{16}\.log")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ESTALE)


def random_name() -> str:
    return os.urandom(8).hex()


class JournalFolder:
    """One numbered folder: a header, a log for each writer, and a mark while it is sealed."""

    def __init__(self, skeleton: str, number: int) -> None:
        self.skeleton = skeleton
        self.number = number  # 0 stands for no journal
        self.path = os.path.join(skeleton + SUFFIX, str(number))

    @staticmethod
    def latest(skeleton: str) -> JournalFolder:
        numbers = map(int, filter(_NUMBERED.fullmatch, _names_in(skeleton + SUFFIX)))
        return JournalFolder(skeleton, max(numbers, default=0))

    def supersede(self, header: bytes, patch: bytes = b"", log: bytes = b"") -> JournalFolder:
        """Start the next journal and remove this one. Another process may get there first."""
        files = {_HEADER: header, _PATCH: patch, FIRST_LOG: log}
        root, following = self.skeleton + SUFFIX, JournalFolder(self.skeleton, self.number + 1)
        draft = os.path.join(root, f"{random_name()}.tmp")
        # The logs quote some of the data, so they are no more open than the skeleton is.
        mode = os.stat(self.skeleton).st_mode & 0o066
        searchable = (mode & 0o044) >> 2  # whoever may read the folder may also enter it
        try:
            os.makedirs(draft, 0o700 | mode | searchable)
            for name, data in files.items():
                if data:
                    _write(os.path.join(draft, name), 0, data, sync=True)
            sync_folder(draft)
            os.rename(draft, following.path)
        except BaseException as error:
            _remove_folder(draft)
            lost_race = (
                isinstance(error, OSError) and self.latest(self.skeleton).number > self.number
            )
            if not lost_race:
                _remove_if_empty(root)
                raise
        sync_folder(root)
        sync_folder(os.path.dirname(root))
        for name in filter(_NUMBERED.fullmatch, _names_in(root)):
            if int(name) <= self.number:
                _remove_folder(os.path.join(root, name))
        return following

    def header(self, max_bytes: int) -> bytes | None:
        return self.read(_HEADER, 0, max_bytes) if self.number else None

    def patch(self, max_bytes: int) -> bytes | None:
        return self.read(_PATCH, 0, max_bytes) if self.number else None

    def survey(self) -> tuple[dict[str, int], bool]:
        """The size of each log, and whether the mark is there."""
        names, sizes = _names_in(self.path), {}
        for name in filter(_LOG.fullmatch, names):
            with _AbsentIsFine():
                sizes[name] = os.stat(os.path.join(self.path, name)).st_size
        return sizes, _SEALING in names

    def read(self, name: str, start: int, max_bytes: int) -> bytes | None:
        """Up to `max_bytes` bytes of one of the files, or None if it is not there."""
        path = os.path.join(self.path, name)
        with _AbsentIsFine():
            flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # it could be a pipe
            with contextlib.closing(FileSource(open_descriptor(path, flags), path)) as file:
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and start <= file.size:
                    return file.read(start, min(max_bytes, file.size - start))
        return None

    def write_log(self, name: str, start: int, data: bytes, *, sync: bool) -> None:
        """Add to a log that only the caller writes. At 0 it is created."""
        _write(os.path.join(self.path, name), start, data, sync=sync)
        if not start:
            sync_folder(self.path)

    def mark_sealing(self) -> None:
        os.close(open_descriptor(os.path.join(self.path, _SEALING), os.O_WRONLY | os.O_CREAT))
        sync_folder(self.path)

    def unmark_sealing(self) -> None:
        with _AbsentIsFine():
            remove_file(os.path.join(self.path, _SEALING))


def remove_journal(skeleton: str) -> None:
    """Remove all that ptfmt keeps beside a file. The current journal is removed last."""
    root = skeleton + SUFFIX
    names = _names_in(root)
    numbered = sorted(filter(_NUMBERED.fullmatch, names), key=int)
    for name in [*filter(_DRAFT.fullmatch, names), *numbered]:
        _remove_folder(os.path.join(root, name))
    _remove_if_empty(root)


def _write(path: str, start: int, data: bytes, *, sync: bool) -> None:
    flags = os.O_WRONLY
    if start == 0:
        flags |= os.O_CREAT | os.O_EXCL
    descriptor = open_descriptor(path, flags)
    try:
        write_fully(descriptor, start, data, threading.Lock())
        if sync:
            sync_data(descriptor)
    finally:
        os.close(descriptor)


def _remove_folder(folder: str) -> None:
    if os.path.islink(folder):
        return
    # The header goes first: without it, what a crash leaves is no journal.
    for name in [_HEADER, _PATCH, *filter(_LOG.fullmatch, _names_in(folder)), _SEALING]:
        with _AbsentIsFine():
            remove_file(os.path.join(folder, name))
    _remove_if_empty(folder)


def _remove_if_empty(folder: str) -> None:
    with _AbsentIsFine(errno.ENOTEMPTY, errno.EEXIST):
        os.rmdir(folder)


def _names_in(folder: str) -> list[str]:
    with _AbsentIsFine():
        return os.listdir(folder)
    return []


class _AbsentIsFine:
    """Suppress the errors that say a path is not there, and those with the given numbers.

    It is a class because, on Python 3.13, a generator that swallows an error leaves a cycle
    through its callers' frames, which keeps their arrays alive.
    """

    def __init__(self, *others: int) -> None:
        self._numbers = _ABSENT + others

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, OSError) and error.errno in self._numbers
