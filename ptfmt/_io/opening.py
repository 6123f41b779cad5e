"""From whatever the caller passed as `f` to a source or a sink."""

from __future__ import annotations

import io
import os
import re
import stat
import sys
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Protocol

from .._errors import NotACheckpointError, UnsupportedError
from .._text import USER_AND_PASSWORD, quote
from .sink import AtomicFileSink, Sink, StreamSink, is_replaceable
from .source import (
    BytesSource,
    FileSource,
    ObjectSource,
    OwningWindow,
    Source,
    folder_error,
    open_descriptor,
    unwrapped,
)

if TYPE_CHECKING:
    from .folders import Files
    from .urls import Address


class _Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


Input = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | io.IOBase
Output = str | os.PathLike[str] | _Writable

_SECRETS = rf"""(?isx)
    {USER_AND_PASSWORD}
  | (?:(?<=http://)|(?<=https://)) [^/?]* @  # a token in the user's place
  | \? .*  # a query, which may be signed
"""


def path_of(f: object) -> str | None:
    """The path or URL that `f` names, or None if it is data or a file object. "~" is expanded."""
    if isinstance(f, str):
        path = f
    elif _is_remote_path(f):
        return str(f)
    elif isinstance(f, os.PathLike):
        path = os.fsdecode(f)
    else:
        return None
    if path.startswith("~"):
        return os.path.expanduser(path)
    return _path_in(path) if path.startswith("file://") else path


def _path_in(file_url: str) -> str:
    from urllib.parse import unquote

    path = re.sub(r"^file://(localhost(?=/))?", "", file_url)
    if os.name == "nt":
        path = re.sub(r"^/(?=[A-Za-z]:)", "", path)
    return os.path.expanduser(
        unquote(path, sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
    )


def _is_remote_path(f: Any) -> bool:
    """Whether `f` is a `UPath` that names no local file."""
    upath = sys.modules.get("upath")
    if upath is None or not isinstance(f, upath.UPath):
        return False
    return f.protocol not in ("", "file", "local")


def options_of(f: Any, storage_options: dict[str, Any] | None) -> dict[str, Any] | None:
    """The options that go with `path_of(f)`: a `UPath` has its own, which those given override."""
    if not _is_remote_path(f):
        return storage_options
    options = dict(f.storage_options)
    if "::" in str(f) and "target_protocol" in options:  # its URL says the same
        options[options.pop("target_protocol")] = options.pop("target_options", {})
        options.pop("fo", None)
    return {**options, **(storage_options or {})}


def is_url(path: str) -> bool:
    scheme, found, _ = path.partition("://")
    return bool(found) and re.fullmatch(r"[A-Za-z][\w+.:-]+", scheme) is not None


def display_name(f: object) -> str:
    """What messages and results call `f`. A URL has no password, token or query in it."""
    name = path_of(f)
    if name is None:
        name = getattr(f, "name", None)
    if not isinstance(name, str):
        return f"<{type(f).__name__}>"
    return re.sub(_SECRETS, "", name) if is_url(name) else name


def absolute(path: str) -> str:
    """`abspath` would take "link/.." for "."."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def open_source(f: Any, storage_options: dict[str, Any] | None = None) -> Source:
    """It raises `IsADirectoryError` for a folder, which `open_folder` takes."""
    path = path_of(f)
    if path is not None:
        if is_url(path):
            return address_of(path, options_of(f, storage_options)).open()
        return _open_path(path)
    name = display_name(f)
    if isinstance(f, (bytes, bytearray, memoryview)):
        return BytesSource(f)
    if isinstance(f, io.TextIOBase):
        raise UnsupportedError("the file is open as text; open it with mode 'rb'", file=name)
    if not hasattr(f, "read"):
        raise UnsupportedError(f"expected a path, bytes or a binary file object, not {quote(f)}")
    return _open_object(f, name)


def open_folder(
    path: str, storage_options: dict[str, Any] | None = None, beside: Source | None = None
) -> Files:
    """On the hub, its files are of the same commit as the one that they are `beside`."""
    from .folders import LocalFiles

    if not is_url(path):
        return LocalFiles(path)
    folder = address_of(path, storage_options)
    folder.commits.update((beside and beside.commits) or {})
    return folder.files()


def split_name(path: str) -> tuple[str, str]:
    """The folder that a path or URL is in, and its last part. Links are not followed."""
    if not is_url(path):
        folder, name = os.path.split(path)
        return folder or os.curdir, name
    from .urls import split_url

    return split_url(path)


def split_member(path: str) -> tuple[str, str] | None:
    """The archive and the member in a path such as "runs.zip/best.pt", if it is one."""
    if is_url(path):
        found = re.fullmatch(r"((?:\w+::)*\w+://.*?/.*?\.(?:zip|tar|tgz|gz))/([^?]+)(\?.*)?", path)
        # One of several saves in a file goes by its number.
        found = found or re.fullmatch(r"((?:\w+::)*\w+://[^?]*/[^/?]*\.\w+)/(\d+)(\?.*)?", path)
        if found is None:
            return None
        archive, inner, query = found.groups("")
        return archive + query, inner
    outer = path
    while not os.path.exists(outer) and outer != os.path.dirname(outer):
        outer = os.path.dirname(outer)
    member = path[len(outer) :].replace(os.sep, "/").strip("/")
    return (outer, member) if member and os.path.isfile(outer) else None


def split_chain(path: str, storage_options: dict[str, Any] | None) -> tuple[str, str] | None:
    """The archive and the member in a URL such as "zip://best.pt::https://host/runs.zip".

    fsspec would read the archive in large blocks, and would not notice if it changed. It is left
    the chains that have options for its own reader, and compressed tars on its own stores.
    """
    found = re.fullmatch(r"(zip|tar)://(.+?)::(.+)", path) if "::" in path else None
    if found is None:
        return None
    kind, member, archive = found.groups()
    is_compressed = kind == "tar" and not archive.partition("?")[0].endswith(".tar")
    if is_compressed and not re.search("(?i)(^|::)(https?|hf)://", archive):
        return None
    if not all(f"{key}://" in archive or f"{key}::" in archive for key in storage_options or {}):
        return None
    return archive, member.strip("/")


def address_of(url: str, storage_options: dict[str, Any] | None) -> Address:
    from .urls import Address

    return Address(url, display_name(url), storage_options or {})


def _open_path(path: str) -> Source:
    if os.name == "nt" and os.path.isdir(path):  # which would otherwise be "access denied"
        raise folder_error(path)
    descriptor = open_descriptor(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
        mode = status.st_mode
        if stat.S_ISREG(mode):
            real_path = _real_path(path, descriptor)
            descriptor, owned = -1, descriptor
            return FileSource(owned, path, real_path, status)
        if stat.S_ISDIR(mode):
            raise folder_error(path)
        if not stat.S_ISFIFO(mode):
            raise NotACheckpointError("this is a device, not a file or a pipe", file=path)
        return _spooled(io.FileIO(descriptor, closefd=False), path)
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def _real_path(path: str, descriptor: int) -> str:
    """Linux tells it in one system call, where `realpath` makes one for each folder."""
    try:
        found = os.readlink(f"/proc/self/fd/{descriptor}") if sys.platform == "linux" else ""
    except OSError:
        found = ""
    is_linked = found.startswith("/") and not found.endswith(" (deleted)")
    return found if is_linked else os.path.realpath(path)


def position_of(f: Any) -> int | None:
    """Where `f` stands, if it is a file object that can seek."""
    if not hasattr(f, "tell") or (sys.platform == "win32" and _is_pipe(f)):
        return None
    try:
        position: int | None = f.tell() if getattr(f, "seekable", lambda: True)() else None
    except (AttributeError, OSError):
        return None
    return position


def _is_pipe(f: Any) -> bool:
    """On Windows a pipe says that it can seek, and then ignores the request."""
    try:
        return stat.S_ISFIFO(os.fstat(unwrapped(f).fileno()).st_mode)
    except (AttributeError, NotImplementedError, OSError, TypeError, ValueError):
        return False


def move_past(file: Any, start: int, source: Source, opener: int) -> None:
    """Leave a file object after the checkpoint in it if another may follow, or else at `start`."""
    if opener != os.getpid():  # A forked child would move the position under its parent.
        return
    with suppress(AttributeError, OSError, ValueError):  # its owner may have closed it
        file.seek(start + source.consumed)


def _open_object(file: Any, name: str) -> Source:
    start = position_of(file)
    try:
        if start is not None:
            whole = _duplicate(file, name) or ObjectSource(file, name)
    except (AttributeError, OSError):
        start = None
    if start is None:
        return _spooled(file, name)
    if start and start >= whole.size:
        raise NotACheckpointError("the file object stands at its end; seek(0) first", file=name)
    return OwningWindow(whole, start) if start else whole


def _spooled(stream: Any, name: str) -> Source:
    from .temporary import pieces_of, spool

    return spool(pieces_of(stream, name), name)


def _duplicate(file: Any, name: str) -> Source | None:
    """Our own descriptor for a plain file: it can be mapped, and read on threads."""
    file = unwrapped(file)
    plain = type(file) in (io.FileIO, io.BufferedReader, io.BufferedRandom)
    if not (plain and type(getattr(file, "raw", file)) is io.FileIO and hasattr(os, "preadv")):
        return None
    if not file.readable():
        raise UnsupportedError("the file is not open for reading; use mode 'rb'", file=name)
    file.flush()
    regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return FileSource(os.dup(file.fileno()), name) if regular else None


def open_sink(
    f: Any, fsync: bool | None = None, storage_options: dict[str, Any] | None = None
) -> Sink:
    """A sink for `f`, to be used in a `with` statement."""
    path, name = path_of(f), display_name(f)
    if path is not None:
        if is_url(path):
            return address_of(path, options_of(f, storage_options)).sink()
        if not os.path.basename(path) or os.path.isdir(path):
            raise folder_error(path)
        if not is_replaceable(path):
            return StreamSink(io.FileIO(path, "w"), path, own=True)  # never replace a device
        return AtomicFileSink(path, fsync)
    if isinstance(f, io.TextIOBase):
        raise UnsupportedError("the file is open as text; open it with mode 'wb'", file=name)
    if not hasattr(f, "write"):
        raise UnsupportedError(f"expected a path or a binary file object, not {quote(f)}")
    return StreamSink(f, name, fsync=bool(fsync))
