"""Renaming new files over old ones, each in one step, even those that this process is reading.

On POSIX that is `os.replace`, and readers keep the old file. Windows refuses it while the old file
is open or mapped anywhere. So there, ptfmt's own readers let go of the file for the moment of the
rename, and then go on with the old bytes through a hard link that ends when they do.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from time import sleep
from typing import Any, Protocol

from .maps import is_mapped
from .names import temporary_name

LOCKS_OPEN_FILES = sys.platform == "win32"
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # A virus scanner holds a file only briefly.
_NOT_PERMITTED, _IN_USE = 5, 32  # Windows gives the first for any file that it will not replace.
_DELETE_ON_CLOSE = getattr(os, "O_TEMPORARY", 0)


class _Reader(Protocol):
    path: str | None
    writable: bool
    _lock: Any
    _descriptor: int | None
    _map: memoryview | None
    _inode: int


_readers: weakref.WeakSet[_Reader] = weakref.WeakSet()
_readers_lock = threading.Lock()
_turn = threading.Lock()  # One thread at a time gathers the readers' own locks.


def note_reader(reader: _Reader) -> None:
    """Let `reader` be asked to make way. It must hold its lock while it uses its descriptor."""
    if LOCKS_OPEN_FILES:
        with _readers_lock:
            _readers.add(reader)


def replace_file(new: str, path: str) -> None:
    """`os.replace`. If the old file stays in use, the error says by what, and where `new` is."""
    if not LOCKS_OPEN_FILES:
        os.replace(new, path)
        return
    for pause in _PAUSES:
        if _try_replacing(new, path):
            return
        if pause == _PAUSES[0] and is_mapped(path):
            gc.collect()  # Arrays that were dropped may linger in a cycle.
        sleep(pause)
    if not _try_replacing(new, path):
        raise _in_use(new, path)


def remove_file(path: str) -> None:
    """`os.unlink`, which on Windows waits for a reader that has the file open for a moment."""
    if LOCKS_OPEN_FILES:
        for pause in _PAUSES:
            with contextlib.suppress(PermissionError), _making_way(path) as is_free:
                if is_free:
                    os.unlink(path)
                    return
            sleep(pause)
    os.unlink(path)


def _try_replacing(new: str, path: str) -> bool:
    """False if one of the two is in use."""
    with _making_way(path) as is_free:
        if not is_free:
            return False
        try:
            os.replace(new, path)
        except PermissionError:
            is_unused = not os.path.lexists(path) and _refusal_to_move(new) != _IN_USE
            if is_unused or _refusal_to_move(path) == _NOT_PERMITTED:
                raise
            return False
    return True


@contextlib.contextmanager
def _making_way(path: str) -> Iterator[bool]:
    """Move ptfmt's readers of a file to a link. Gives False if something else has it open too."""
    with _turn, _let_go(path) as link:
        if link is not None and _refusal_to_move(path) == _IN_USE:  # A link to it would stay.
            yield False
            return
        if link is not None:
            with contextlib.suppress(OSError):  # FAT has no hard links.
                os.link(path, link)
        yield True


def _refusal_to_move(path: str) -> int | None:
    """Windows's error number, if any, for renaming a file to itself, which changes nothing."""
    try:
        os.rename(path, path)
    except OSError as error:
        return getattr(error, "winerror", None)
    return None


@contextlib.contextmanager
def _let_go(path: str) -> Iterator[str | None]:
    """Have ptfmt's readers of a file wait, with no hold on it, while the block may replace it.

    Gives the name under which they will look for a file that was replaced, if there are any.
    """
    with contextlib.ExitStack() as stack:
        status = _status_of(path)
        readers = [] if status is None else _lock_readers(path, status, stack)
        if status is None or not readers:
            yield None
            return
        folder, name = os.path.split(path)
        link = os.path.join(folder, temporary_name(name))
        stack.callback(_resume, readers, path, link, status)
        for reader in readers:
            reader._map = None  # It is made again when it is next wanted.
            _reopen(reader, os.devnull)
        yield link


def _lock_readers(path: str, status: os.stat_result, stack: contextlib.ExitStack) -> list[_Reader]:
    with _readers_lock:
        likely = [reader for reader in _readers if reader._inode == status.st_ino]
    found = []
    for reader in likely:
        # The names are compared too, since some network drives give all files one number.
        if reader.path is not None and _real(reader.path) == _real(path):
            stack.enter_context(reader._lock)
            if reader._descriptor is not None:
                found.append(reader)
    return found


def _resume(readers: list[_Reader], path: str, link: str, status: os.stat_result) -> None:
    """Give the readers their file back, under whichever name it now has."""
    now = _status_of(path)
    has_stayed = now is not None and _identity_of(now) == _identity_of(status)
    name, flags = (path, 0) if has_stayed else (link, _DELETE_ON_CLOSE)
    for reader in readers:
        assert reader._descriptor is not None
        with contextlib.suppress(OSError):
            _reopen(reader, name, flags)
        if _identity_of(os.fstat(reader._descriptor)) != _identity_of(status):
            os.close(reader._descriptor)
            reader._descriptor = None  # It opens the path again, and so finds a changed file.
    if has_stayed or all(reader._descriptor is None for reader in readers):
        with contextlib.suppress(OSError):
            os.unlink(link)
    if not has_stayed:
        with _readers_lock:
            _readers.difference_update(readers)


def _reopen(reader: _Reader, path: str, flags: int = 0) -> None:
    """The descriptor keeps its number, which another thread may have fetched already."""
    assert reader._descriptor is not None
    flags |= os.O_RDWR if reader.writable else os.O_RDONLY
    descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0))
    try:
        os.dup2(descriptor, reader._descriptor, inheritable=False)
    finally:
        os.close(descriptor)


def _in_use(new: str, path: str) -> OSError:
    """The error for a file that stays in use. The work that went into the new file is kept."""
    if is_mapped(path):
        cause = "arrays that were read from it with mmap=True still map it"
        cure = "delete or copy those arrays first, or write to another name"
    else:
        cause = "another program, or a file object in this one, has it open"
        cure = "close it there first, or write to another name"
    text = f"Windows cannot replace this file while {cause}; {cure}"
    parent, name = os.path.split(path)
    folder = os.path.join(parent, f"{name[:40]}.{os.urandom(4).hex()}.new")
    with contextlib.suppress(OSError):
        os.mkdir(folder)
        os.rename(new, os.path.join(folder, name))
        text += f". What was to replace it is kept in the folder {folder}"
    return OSError(errno.EBUSY, text, path)


def _real(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def _identity_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
