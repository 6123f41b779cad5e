"""URLs as files, folders and sinks, whichever client is behind them."""

from __future__ import annotations

import errno
import json
import re
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from .._errors import UnsupportedError
from . import hub
from .caches import CACHES, WHOLE_FILES, CachedFile
from .connections import Connection, forget, is_file, resolve, version_of
from .folders import Files
from .locations import GOOGLE, S3, WEB, Location, protocols_of
from .remote import open_remote, replaced
from .replies import RequestRange
from .sink import Sink
from .source import Source, folder_error
from .uploads import check_replaceable, open_upload

if TYPE_CHECKING:
    from .web import WebFile

_COPYING = (*S3, *GOOGLE, "memory")  # These copy an object by themselves, in one step.


class Address(Location):
    """What can be done with a URL."""

    @property
    def _cache(self) -> str | None:
        """The cache that the URL begins with, as in simplecache::s3://bucket/model.pt."""
        first, chained, _ = self.scheme.partition("::")
        return first if chained and first in CACHES else None

    def uncached(self) -> Address:
        """The same place, without the caches in front of it."""
        if self._cache is None:
            return self
        url = self.url.partition("::")[2]
        options = {key: self.options[key] for key in self.options.keys() & protocols_of(url)}
        return replace(self, url=url, options=options).uncached()

    def cached(self) -> CachedFile:
        return CachedFile(self, self.uncached())

    def requester(self) -> RequestRange:
        if self._cache is not None:  # A cache of blocks would join those of two versions.
            return self.uncached().requester()
        if self.scheme in (*WEB, "hf"):
            return _web_file(hub.file_of(self) if self.scheme == "hf" else self).request
        if self.scheme in S3:
            from .s3 import S3Object

            return S3Object(self).request
        return Connection(self).request

    def open(self) -> Source:
        try:
            return self.cached().open() if self._cache in WHOLE_FILES else open_remote(self)
        except FileNotFoundError:
            if self.uncached().scheme == "hf" and self.uncached().entries():
                raise folder_error(self.name) from None
            raise

    def is_file(self) -> bool:
        if self.uncached().scheme in WEB:  # only a writer asks, and it will be refused
            return False
        with Connection(self.uncached()).use() as (filesystem, path):
            return is_file(filesystem, path)

    def entries(self) -> dict[str, dict[str, Any]]:
        """What a folder holds now, by name, as fsspec describes it."""
        try:
            if self.scheme == "hf" and not self.url.startswith(hub.BUCKETS):
                return self._entries_on_the_hub()
            with Connection(self).use() as (filesystem, path):
                forget(filesystem, path)
                entries = filesystem.ls(path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        inside = (entry for entry in entries if entry["name"].strip("/") != path.strip("/"))
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in inside}

    def _entries_on_the_hub(self) -> dict[str, dict[str, Any]]:
        pages = _web_file(hub.listing_of(self)).pages()
        try:
            return {
                entry["path"].rpartition("/")[2]: {"type": entry["type"], "size": entry["size"]}
                for page in pages
                for entry in json.loads(page)
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            cause = "the server's answer is not the hub's list of files; check the endpoint"
            raise OSError(errno.EPROTO, cause, self.name) from None

    def files(self) -> Files:
        if self._cache in WHOLE_FILES:
            return _CachedFiles(self)
        store = self.uncached()
        return _UnlistedFiles(store) if store.scheme in WEB else _ListedFiles(store)

    def sink(self) -> Sink:
        return open_upload(self.uncached(), self.forget)

    def remove(self) -> None:
        with Connection(self.uncached()).use() as (filesystem, path):
            filesystem.rm_file(path)
        self.forget()

    def check_replaceable(self) -> None:
        check_replaceable(self.uncached())

    def copy_to(self, target: Address) -> bool:
        """Have the store copy it, if it can."""
        if self.uncached().scheme not in _COPYING:
            return False
        try:
            with Connection(self.uncached()).use() as (filesystem, path):
                filesystem.cp_file(path, resolve(target.uncached())[1])
        except NotImplementedError:  # as in Google's zonal buckets
            return False
        target.forget()
        return True

    def forget(self) -> None:
        """Or a cache, or the caller's own file system, would go on showing the old file."""
        store = self.uncached()
        if store.scheme in (*_COPYING, "hf"):
            forget(*resolve(store))
        if self._cache is not None:
            self.cached().drop()

    def __truediv__(self, name: str) -> Address:
        """A file in this folder. A query, which may hold a token, is kept."""
        folder, suffix = _without_suffix(self.url)
        part = quote(name, errors="surrogateescape") if self.uncached().scheme in WEB else name
        shown = f"{self.name.rstrip('/')}/{name}"
        if not folder.endswith("/"):
            folder += "/"
        return replace(self, url=folder + part + suffix, name=shown)


def _web_file(location: Location) -> WebFile:
    from .web import WebFile  # Other stores need no urllib3.

    return WebFile(location)


def split_url(url: str) -> tuple[str, str]:
    """The URL of the folder, and the name in it."""
    path, suffix = _without_suffix(url)
    cut = path.rfind("/") + 1
    return path[:cut] + suffix, path[cut:]


def _without_suffix(url: str) -> tuple[str, str]:
    """Split the path from a query, or from the outer URL in a chain such as zip://a::s3://b."""
    scheme = url.partition("://")[0]
    suffix = r"\?" if scheme.lower().rpartition("::")[2] in WEB else r"::(?=\w+(?:://|::))"
    found = re.compile(suffix).search(url, len(scheme))
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


class _UnlistedFiles(Files):
    """A folder that can only be asked for each name, as over HTTP.

    A file that is replaced once `size` has seen it can no longer be opened, or a model could be
    made of the shards of two versions.
    """

    remote = True

    def __init__(self, folder: Address) -> None:
        self.name = folder.name
        self._folder = folder
        self._sizes: dict[str, int | None] = {}
        self._versions: dict[str, Hashable] = {}

    def names(self, below: str) -> Iterator[str]:
        raise UnsupportedError("a folder cannot be listed over HTTP; give the URL of a file")
        yield  # Like any folder's, the failure comes when the names are gone through.

    def size(self, name: str) -> int | None:
        if name not in self._sizes:
            self._sizes[name] = self._ask_size(name)
        return self._sizes[name]

    def _ask_size(self, name: str) -> int | None:
        try:
            with (self._folder / name).requester()(0, 1) as reply:
                self._versions[name] = reply.version
            if reply.size is not None:
                return reply.size
            with closing(self.open(name)) as copy:
                return copy.size
        except FileNotFoundError:
            return None
        except PermissionError:  # A bucket that may not be listed says this of an absent key.
            self.has_refused = True
            return None

    def open(self, name: str) -> Source:
        return open_remote(self._folder / name, self._versions.get(name))


class _ListedFiles(_UnlistedFiles):
    """Each subfolder is listed once, which answers for all of its files."""

    def __init__(self, folder: Address) -> None:
        super().__init__(folder)
        self._lock = threading.Lock()
        self._listings: dict[str, dict[str, dict[str, Any]]] = {}

    def names(self, below: str) -> Iterator[str]:
        folders = deque([below])
        while folders:
            folder = folders.popleft()
            for name, entry in self._listing(folder).items():
                if entry["type"] != "directory":
                    yield folder + name
                elif not name.startswith("."):
                    folders.append(f"{folder}{name}/")

    def size(self, name: str) -> int | None:
        if "::" in name:  # fsspec would chain it to another URL
            return None
        try:
            entry = self._entry(name)
        except PermissionError:  # a bucket may let its objects be read, and yet not listed
            return super().size(name)
        return None if entry is None or entry["type"] == "directory" else int(entry["size"])

    def open(self, name: str) -> Source:
        source = super().open(name)
        if name in self._versions or self._folder.scheme == "hf":  # which pins its commit
            return source
        with ExitStack() as on_error:
            on_error.callback(source.close)
            self._check_unchanged(name)
            on_error.pop_all()
        return source

    def _check_unchanged(self, name: str) -> None:
        address, listed = self._folder / name, version_of(self._entry(name) or {})
        with Connection(address).use() as (filesystem, path):
            forget(filesystem, path)
            described = version_of(filesystem.info(path))
        # Some stores give a version differently in `ls` and `info`, so
        # only a new listing can prove a change.
        if described[:1] != listed[:1]:
            folder, slash, base = name.rpartition("/")
            if version_of((self._folder / (folder + slash)).entries().get(base, {})) != listed:
                raise replaced(address.name)

    def _entry(self, name: str) -> dict[str, Any] | None:
        """Go down from the top, so as to ask for no subfolder that is not there."""
        *parts, base = name.split("/")
        folder = ""
        for part in parts:
            if self._listing(folder).get(part, {}).get("type") != "directory":
                return None
            folder += part + "/"
        return self._listing(folder).get(base)

    def _listing(self, folder: str) -> dict[str, dict[str, Any]]:
        with self._lock:
            if folder not in self._listings:
                self._listings[folder] = dict(sorted((self._folder / folder).entries().items()))
            return self._listings[folder]


class _CachedFiles(Files):
    """A folder behind a cache of whole files. The store is asked only about what is not there."""

    def __init__(self, folder: Address) -> None:
        self.name = folder.name
        self._folder = folder
        self._store = folder.uncached().files()

    def names(self, below: str) -> Iterator[str]:
        return self._store.names(below)

    def size(self, name: str) -> int | None:
        address = self._folder / name
        if "::" in name or not address.cached().exists():
            return self._store.size(name)
        with closing(address.open()) as source:
            return source.size

    def open(self, name: str) -> Source:
        return (self._folder / name).open()
