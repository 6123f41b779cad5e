"""Putting a checkpoint under a name, which holds the old one or the new one, whole, at all times.

A checkpoint is one file, or shards and an index. One file is replaced in a single step. A set is
whatever its index lists, so a set is replaced by replacing the index:

1. Each shard is written under its own name if that is free, and otherwise under a temporary one.
2. The index is switched to those files.
3. The temporary ones are linked or copied to their own names, and the index is switched again.
4. Whatever the index no longer lists is removed. That step also follows a failure.

Each writer makes one whole file under a name that it is told. So writers in other processes, or on
other machines, share no open file or lock.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._errors import Advice, RequestError, UnsupportedError
from .._limits import DEFAULT_LIMITS
from .._text import quote
from .background import BACKGROUND
from .folders import stays_inside
from .names import INDEX, SHARD_NUMBERS, STAGING, temporary_name
from .opening import absolute, address_of, display_name, is_url, open_sink, open_source, path_of
from .replacing import remove_file, replace_file
from .sink import AtomicFileSink, Sink, check_writable, is_replaceable, make_folder_for, sync_folder
from .source import Source, folder_error
from .threads import SPAN, ranges

_OVERWRITE = "overwrite=True", "--force"

Options = dict[str, Any] | None


def refuse_existing(name: str, storage_options: Options = None) -> None:
    """Raise `FileExistsError` if there is a file of this name."""
    path = str(path_of(name))
    if _system_of(path, storage_options).is_file(path):
        raise _exists(path)


class Place(NamedTuple):
    """Where one file is to be written. It can be pickled."""

    path: str
    name: str  # for messages
    like: str | None  # the old file whose permissions it gets
    options: Options

    def open(self) -> Sink:
        if self.like is None or is_url(self.path):
            sink = open_sink(self.path, None, self.options)
        else:
            sink = AtomicFileSink(self.path, fsync=True, like=self.like)
        sink.name = self.name
        return sink

    def link_to(self, file: str) -> None:
        """Give it the bytes and the permissions of a local file."""
        try:
            os.link(file, self.path)
        except OSError:  # FAT and many mounts have no hard links.
            _copy_bytes(open_source(file), self._replace(like=file))


class Destination:
    """A name such as "out/model.safetensors", and the files that now stand under it.

    With `shards`, which are paths beside it, the new checkpoint is those and an index.
    """

    def __init__(self, path: str, shards: Sequence[str] = (), options: Options = None) -> None:
        _check_shard_names(shards)
        BACKGROUND.wait_for(path)
        self._path = path
        self._index = path + INDEX
        self._shards = shards
        self._options = options
        self._system = _system_of(path, options)
        self.files = [*shards, self._index] if shards else [path]
        self._old = [path] if self._system.is_file(path) else []
        self._listed = self._listed_shards()
        others = dict.fromkeys([*shards, *self._listed, self._index])
        self._old += filter(self._system.is_file, others)

    def check(self, overwrite: bool | None, sources: Iterable[str] = ()) -> None:
        """Raise unless all that would be replaced or removed may be. `sources` are being read."""
        if overwrite or not self._old:
            return
        if overwrite is not None:
            raise _exists(self._old[0])
        advice = Advice.naming("write to another name, or pass {} to replace it", _OVERWRITE)
        read = set(map(_identity, sources)) - {None}
        for path in self._old:
            if _identity(path) in read:
                raise RequestError("this is the source", file=display_name(path), advice=advice)
        if self._shards and self._path in self._old:
            cause = "this whole file would be loaded in place of the new shards"
            raise RequestError(cause, file=display_name(self._path), advice=advice)
        if not self._shards and self._index in self._old:
            cause = "this set of shards could be loaded in place of the new file"
            raise RequestError(cause, file=display_name(self._index), advice=advice)

    def writing(
        self, index: bytes | None = None, *, by_workers: bool = False
    ) -> contextlib.AbstractContextManager[list[Place]]:
        """Gives a place for the one file, or for each shard of `index`.

        The block must fill them all, and no writer may outlive it. If the old checkpoint was of
        the other form, it is removed last.
        """
        for path in self._old:
            self._system.check_replaceable(path)
        self._system.prepare(self.files)
        if index is None:
            return self._writing_file(by_workers)
        return self._writing_shards(index, by_workers)

    @contextlib.contextmanager
    def _writing_file(self, by_worker: bool) -> Iterator[list[Place]]:
        # A worker's file takes the name only when the block ends, as the caller may yet refuse it.
        if by_worker and self._system.can_replace(self._path):
            temporary = _temporary_for(self._system.resolved(self._path))
            try:
                yield [self._place(self._path, temporary, by_worker)]
                self._check_arrived(self._path, temporary)
                self._system.copy(temporary, self._system.resolved(self._path))
                self._system.remove(temporary)
            except BaseException:
                self._clean_up([temporary])
                raise
        else:
            yield [self._place(self._path, self._path, by_worker)]
        if self._index in self._old:
            for path in [self._index, *self._listed]:
                self._system.remove(path)

    @contextlib.contextmanager
    def _writing_shards(self, index: bytes, by_workers: bool) -> Iterator[list[Place]]:
        taken = {*self._old, *self._listed}
        temporaries = {path: _temporary_for(path) for path in self._shards if path in taken}
        written = {path: temporaries.get(path, path) for path in self._shards}
        try:
            yield [self._place(path, file, by_workers) for path, file in written.items()]
            for path, file in written.items():
                self._check_arrived(path, file)
            if temporaries:
                relisted = _relisted(index, temporaries)
                self._system.put(self._index, relisted, self._like(self._index))
            for path, temporary in temporaries.items():
                self._system.copy(temporary, path)
            self._system.put(self._index, index, self._like(self._index))
            for path in {*temporaries.values(), *self._listed}.difference(self._shards):
                self._system.remove(path)
        except BaseException:
            self._clean_up([*written.values(), *self._listed])
            raise
        if self._path in self._old:
            self._system.remove(self._path)

    def _place(self, path: str, file: str, by_worker: bool) -> Place:
        if by_worker and not is_url(file):  # A worker may have another working folder.
            file = absolute(file)
        return Place(file, display_name(path), self._like(path), self._options)

    def _like(self, path: str) -> str | None:
        """A name that is new takes after the old checkpoint, which may have been private."""
        if not self._old or (path not in self._old and not self._system.can_replace(path)):
            return None
        return self._system.resolved(path if path in self._old else self._old[0])

    def _check_arrived(self, path: str, file: str) -> None:
        if not self._system.is_file(file):
            cause = "a worker wrote it where the caller cannot see it, so they share no such folder"
            raise FileNotFoundError(errno.ENOENT, cause, display_name(path))

    def _clean_up(self, paths: list[str]) -> None:
        """Remove those that the index does not list. Only it knows whether it was switched."""
        with contextlib.suppress(OSError):
            for path in set(paths).difference(self._listed_shards()):
                with contextlib.suppress(OSError):
                    self._system.remove(path)

    def _listed_shards(self) -> list[str]:
        """The files in the index that are named as this checkpoint's shards are.

        An index is text that anyone may have written, so no other name in it is ever touched.
        """
        if not self._system.is_file(self._index):
            return []
        with contextlib.closing(self._system.open(self._index)) as source:
            text = source.read(0, min(source.size, DEFAULT_LIMITS.index_bytes))
        try:
            names = {name for name in json.loads(text)["weight_map"].values() if type(name) is str}
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            return []
        stem, extension = _split_extension(os.path.basename(self._path))
        shard = re.compile(rf"({re.escape(stem)}{SHARD_NUMBERS}|\.{STAGING}){re.escape(extension)}")
        return [_beside(self._path, name) for name in sorted(names) if shard.fullmatch(name)]


def _exists(path: str) -> OSError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), display_name(path))


def _check_shard_names(shards: Sequence[str]) -> None:
    for name in map(os.path.basename, shards):
        if not stays_inside(name):
            raise UnsupportedError(
                f"no index may name the shard {quote(name)}, which on Windows is a path to "
                "another folder; choose a name with no backslash or drive letter"
            )


def _split_extension(name: str) -> tuple[str, str]:
    cut = len(name) - len(".pth.tar") if name.lower().endswith(".pth.tar") else name.rfind(".")
    return (name[:cut], name[cut:]) if cut >= 0 else (name, "")


def _beside(path: str, name: str) -> str:
    return path.removesuffix(os.path.basename(path)) + name


def _temporary_for(path: str) -> str:
    return _beside(path, temporary_name(extension=_split_extension(os.path.basename(path))[1]))


def _relisted(index: bytes, temporaries: dict[str, str]) -> bytes:
    """The index, with temporary names in the place of the shards' own."""
    names = {os.path.basename(path): os.path.basename(new) for path, new in temporaries.items()}
    document = json.loads(index)
    files = document["weight_map"]
    document["weight_map"] = {tensor: names.get(file, file) for tensor, file in files.items()}
    return json.dumps(document).encode()


def _identity(name: str) -> object:
    """Equal for two names of one file, and None for a name of none."""
    if is_url(name):  # The last link of a chain is where the bytes are.
        name = re.sub(r"^local://", "file://", re.split(r"::(?=\w+://)", display_name(name))[-1])
        if not name.startswith("file://"):
            return name.partition("://")[2].strip("/")
    try:
        status = os.stat(str(path_of(name)))
    except (OSError, ValueError):  # such as "<bytes>"
        return None
    # Some mounts give all files one number.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(name)


def _system_of(path: str, options: Options) -> _Disk | _Remote:
    return _Remote(options) if is_url(path) else _Disk()


class _Disk:
    """`put` and `copy` replace a symbolic link itself, since sets can share what it leads to."""

    def is_file(self, path: str) -> bool:
        try:
            return stat.S_ISREG(os.stat(path).st_mode)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                return False
            raise

    def open(self, path: str) -> Source:
        return open_source(path)

    def resolved(self, path: str) -> str:
        return os.path.realpath(path)

    def can_replace(self, path: str) -> bool:
        return is_replaceable(path)

    def check_replaceable(self, path: str) -> None:
        check_writable(path, path)

    def prepare(self, paths: Sequence[str]) -> None:
        for path in filter(os.path.isdir, paths):
            raise folder_error(path)
        make_folder_for(paths[0])

    def put(self, path: str, data: bytes, like: str | None) -> None:
        renaming = self._renamed_to(path, sync=like is not None)
        with renaming as temporary, Place(temporary, path, like, None).open() as sink:
            sink.write_at(0, data)

    def copy(self, old: str, new: str) -> None:
        with self._renamed_to(new, sync=True) as temporary:
            Place(temporary, new, old, None).link_to(old)

    @contextlib.contextmanager
    def _renamed_to(self, path: str, *, sync: bool) -> Iterator[str]:
        temporary = _temporary_for(path)
        try:
            yield temporary
            replace_file(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(temporary)
            raise
        if sync:  # or a loss of power could keep a later step without this one
            sync_folder(os.path.dirname(path) or os.curdir)

    def remove(self, path: str) -> None:
        if self.is_file(path):
            remove_file(path)


class _Remote:
    def __init__(self, options: Options) -> None:
        self._options = options

    def is_file(self, url: str) -> bool:
        return address_of(url, self._options).is_file()

    def open(self, url: str) -> Source:
        return address_of(url, self._options).uncached().open()

    def resolved(self, url: str) -> str:
        return url

    def can_replace(self, url: str) -> bool:
        return True  # or else `check_replaceable` says so

    def check_replaceable(self, url: str) -> None:
        address_of(url, self._options).check_replaceable()

    def prepare(self, urls: Sequence[str]) -> None:
        """An object store has no folders to make."""

    def put(self, url: str, data: bytes, like: str | None) -> None:
        with open_sink(url, None, self._options) as sink:
            sink.write_at(0, data)

    def copy(self, old: str, new: str) -> None:
        if not address_of(old, self._options).copy_to(address_of(new, self._options)):
            _copy_bytes(self.open(old), Place(new, display_name(new), None, self._options))

    def remove(self, url: str) -> None:
        if self.is_file(url):
            address_of(url, self._options).remove()


def _copy_bytes(source: Source, place: Place) -> None:
    with contextlib.closing(source), place.open() as sink, source.expecting(0, source.size):
        sink.expect(source.size)
        for start, stop in ranges(0, source.size, SPAN):
            sink.write_at(start, source.read(start, stop - start))
