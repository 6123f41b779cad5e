"""A URL with its options, and the errors of reaching it."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .._errors import Error
from .._text import USER_AND_PASSWORD

WEB = ("http", "https")
S3 = ("s3", "s3a")
GOOGLE = ("gs", "gcs")
AZURE = ("az", "abfs", "abfss")
IDLE_TIMEOUT = 120  # seconds of silence; a whole request may take any time

_STORES = {*WEB, *S3, *GOOGLE, *AZURE, "hf", "ftp", "sftp", "ssh"}
_SECRETS = re.compile(USER_AND_PASSWORD + r"|(?<=://)[^/\s]*@|[^/\s:'\"]*:[^/\s]*@|\?[^\s\"]+")
_NUMBERS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
}


def protocols_of(url: str) -> list[str]:
    """The protocols in a chain such as zip://a::simplecache::s3://b, from left to right."""
    if url.partition("://")[0].lower() in WEB:  # its host and its query may hold "::"
        return [url.partition("://")[0].lower()]
    return [name.lower() for name in re.findall(r"(?:^|::)([A-Za-z][\w+.-]*)(?=://|::)", url)]


@dataclass(frozen=True)
class Location:
    """It holds no connection, so it can be sent to another process."""

    url: str = field(repr=False)
    name: str  # for messages
    options: dict[str, Any] = field(repr=False)
    commits: dict[str, str] = field(
        default_factory=dict
    )  # by revision; a checkpoint's files share it
    process: int = field(default_factory=os.getpid)  # where the objects in `options` belong

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.name, self.options, self.commits)

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0].lower()

    def own_options(self) -> dict[str, Any]:
        """Those for the first protocol. One call may have others for the other end of a copy."""
        first, *rest = protocols_of(self.url)
        options = {**self.options.get(first, {}), **self.options}
        return {key: options[key] for key in options if key not in {first, *rest, *_STORES}}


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
        if any("Timeout" in base.__name__ for base in kind.__mro__):  # They have no common base.
            cause = f"the request timed out after {time.monotonic() - began:.1f} seconds"
            raise TimeoutError(errno.ETIMEDOUT, cause, name) from None
        if kind.__module__ != "builtins" or kind is EOFError:
            raise OSError(errno.EIO, without_secrets(f"{kind.__name__}: {error}"), name) from None
        if not isinstance(error, OSError):
            error.args = (without_secrets(str(error)),)
            raise error from None
        number = error.errno or _NUMBERS.get(kind, errno.EIO)
        cause = without_secrets(error.strerror or str(error))
        if kind in _NUMBERS and kind is not PermissionError and not error.strerror:
            cause = os.strerror(number)  # fsspec gives only the path.
        raise kind(number, cause, name) from None
