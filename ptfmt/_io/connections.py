"""The fsspec file system behind a URL: making one, sharing it, and seeing past its caches."""

from __future__ import annotations

import errno
import io
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from .._errors import Error, UnsupportedError

WEB = ("http", "https")
S3 = ("s3", "s3a")
IDLE_TIMEOUT = 120  # seconds of silence; a whole request may take any time

# These are synchronous, but keep no position or conversation from one call to the next.
_STATELESS = ("memory", "file", "local", "hf", "hdfs", "arrow_hdfs", "webhdfs")
_WRAPPING_OPTIONS = {"fo", "fs", "target_protocol"}
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|[^/\s:'\"]*:[^/\s]*@|\?[^\s'\"]+")
_NUMBERS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
}

_locks: dict[tuple[int, str], threading.RLock] = {}


def protocols_of(url: str) -> list[str]:
    """The protocols in a chain such as zip://a::simplecache::s3://b, from left to right."""
    if url.partition("://")[0].lower() in WEB:  # its host and its query may hold "::"
        return [url.partition("://")[0].lower()]
    return [name.lower() for name in re.findall(r"(?:^|::)([A-Za-z][\w+.-]*)(?=://|::)", url)]


@dataclass(frozen=True)
class Location:
    """A URL and its options. It holds no connection, so it can be sent to another process."""

    url: str = field(repr=False)
    name: str  # for messages
    options: dict[str, Any] = field(repr=False)
    process: int = field(default_factory=os.getpid)  # where the objects in `options` belong

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.name, self.options)

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    def resolve(self, *, fresh: bool = False) -> tuple[Any, str]:
        """The file system and the path in it. fsspec reuses a file system unless `fresh`."""
        if self.process != os.getpid() and _has_connection(self.options):
            raise UnsupportedError(
                "a forked process cannot share the open file or file system in storage_options; "
                "open the checkpoint in each process, or name everything in the URL",
                file=self.name,
            )
        protocols = protocols_of(self.url)
        options = dict(self.options)
        for protocol in options.keys() & protocols:  # fsspec writes into these
            options[protocol] = dict(options[protocol])
        if fresh:
            options["skip_instance_cache"] = True
        is_web = self.scheme in WEB
        try:
            from fsspec.core import url_to_fs

            with as_os_errors(self.name):
                # fsspec would cut a web address at any "::".
                filesystem, path = url_to_fs(f"{self.scheme}://" if is_web else self.url, **options)
        except ImportError as error:
            lacking = error.name == "fsspec" or is_web
            step = "pip install 'ptfmt[remote]'" if lacking else str(error)
            raise UnsupportedError(f"this URL needs another package: {step}") from None
        except ValueError as error:
            # Its words may quote any piece of a URL that it could not take apart.
            cause = f": {without_secrets(str(error))}" if self.url == self.name else ""
            raise UnsupportedError(
                f"fsspec cannot use this URL{cause}",
                file=self.name,
                advice=None if cause else "check its scheme, and percent-encode its password",
            ) from None
        if type(filesystem).__name__ == "SFTPFileSystem":
            channel = filesystem.ftp.get_channel()
            if channel.closed and not fresh:  # fsspec keeps even a connection that has ended
                return self.resolve(fresh=True)
            channel.settimeout(options.get("timeout", IDLE_TIMEOUT))  # paramiko sets no limit
        return filesystem, self.url if is_web else path


class Connection:
    """A file system that any thread of one process may use.

    Most synchronous ones have a single socket or file position, so threads take turns. fsspec
    hands the same instance to many callers, and hides it inside chains, so the lock belongs to
    the protocol at the end of the chain and not to the instance.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._resolved: tuple[Any, str] | None = None
        protocols = protocols_of(location.url)
        key = os.getpid(), protocols[-1].replace("ssh", "sftp")
        self._lock: AbstractContextManager[Any] = _locks.setdefault(key, threading.RLock())
        is_plain = len(protocols) == 1 and not location.options.keys() & _WRAPPING_OPTIONS
        with nullcontext() if is_plain else self._lock:  # making a wrapper reads what it wraps
            self._resolved = location.resolve()
        is_safe = self._resolved[0].async_impl or protocols[0] in _STATELESS
        self.parallel = bool(is_plain and is_safe)
        if self.parallel:
            self._lock = nullcontext()

    @contextmanager
    def use(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path, with errors turned into `OSError`."""
        with self._lock, as_os_errors(self._location.name):
            if self._resolved is None:
                self._resolved = self._location.resolve(fresh=True)
            try:
                yield self._resolved
            except BaseException:
                # The next caller might get the rest of this one's answer. An archive that was
                # given as an open file has no such state, and cannot be opened a second time.
                if not self.parallel and "fo" not in self._location.options:
                    self._resolved = None
                raise


def _has_connection(options: Mapping[str, Any]) -> bool:
    """Whether options hold an object whose descriptor a fork would share."""
    for value in options.values():
        if isinstance(value, Mapping):
            found = _has_connection(value)
        elif hasattr(value, "cat_file"):
            protocol = value.protocol if isinstance(value.protocol, str) else value.protocol[0]
            found = protocol not in _STATELESS
        else:
            found = hasattr(value, "read") and not isinstance(value, io.BytesIO)
        if found:
            return True
    return False


def forget(filesystem: Any, path: str) -> None:
    """Make the next question about `path` go to the store."""
    filesystem.invalidate_cache(path)
    # adlfs and FTP answer from the parent's listing, and drop only the name that they are given.
    # The Hub drops the parents itself, and would take a repository's owner for a bad path.
    if filesystem.protocol != "hf":
        filesystem.invalidate_cache(path.rstrip("/"))
        filesystem.invalidate_cache(filesystem._parent(path.rstrip("/")))


def without_secrets(text: str) -> str:
    """A library's message, less the credentials and queries of the URLs in it."""
    return _SECRETS.sub("", text)


@contextmanager
def as_os_errors(name: str) -> Iterator[None]:
    """Each store's client has errors of its own, which a caller of ptfmt cannot know.

    They may quote a whole URL, so each is kept only as a `__context__`, out of tracebacks.
    """
    began = time.monotonic()
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or getattr(error, "filename", None) == name:
            raise
        kind = type(error)
        if any("Timeout" in base.__name__ for base in kind.__mro__):
            cause = f"the request timed out after {time.monotonic() - began:.1f} seconds"
            raise TimeoutError(errno.ETIMEDOUT, cause, name) from None
        if kind is EOFError or _is_reset(error):
            cause = "the server closed the connection"
            raise ConnectionResetError(errno.ECONNRESET, cause, name) from None
        if kind.__module__ != "builtins":
            raise OSError(errno.EIO, without_secrets(f"{kind.__name__}: {error}"), name) from None
        if not isinstance(error, OSError):
            error.args = (without_secrets(str(error)),)
            raise error from None
        number = error.errno or _NUMBERS.get(kind, errno.EIO)
        cause = without_secrets(error.strerror or str(error))
        if kind in _NUMBERS and kind is not PermissionError and not error.strerror:
            cause = os.strerror(number)  # fsspec gives only the path.
        raise kind(number, cause, name) from None


def _is_reset(error: Exception) -> bool:
    if type(error).__name__ in ("ServerDisconnectedError", "ClientConnectionResetError"):
        return True
    if str(error).startswith(("Socket is closed", "Server connection dropped")):  # from paramiko
        return True
    return getattr(error, "errno", None) in (errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE)
