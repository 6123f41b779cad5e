"""From whatever the caller passed to the reader of its format.

Opening is one loop. At each turn it has a file or a bundle of files in hand, and asks the table of
formats what that is. A checkpoint is read, which ends the loop. Anything else is unwrapped: a
compressed file gives another file, an archive gives a bundle, and a bundle gives the member that
the path names, or its only checkpoint.

Every module that the plain zip format does not need is imported only when it is reached.
"""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from .._containers.bundle import Bundle
from .._containers.zip import ZipBundle
from .._errors import CorruptError, Error, NotACheckpointError, UnsupportedError, located
from .._io.opening import (
    display_name,
    is_url,
    open_folder,
    options_of,
    path_of,
    split_chain,
    split_member,
    split_name,
)
from .._io.source import Source
from .._limits import Steps
from .._zip.directory import MisplacedDirectory, MissingDirectory
from .._zip.reader import Archive
from .._zip.records import PICKLE, SERIALIZATION_ID
from . import table
from .reading import Contents, Reading, TrailingBytes
from .table import Form, Format, format_of_bundle, format_of_source, head_of, imported

_USUAL_RECORDS = {
    PICKLE,
    SERIALIZATION_ID,
    ".format_version",
    ".storage_alignment",
    "byteorder",
    "version",
}

Beside = Callable[[], tuple[Bundle, str]]
"""Gives the folder that a file is in, and the file's name there."""


class _InHand(NamedTuple):
    """How far opening has come."""

    item: Source | Bundle
    path: str = ""  # what is left of the caller's path, to be followed inside the item
    beside: Beside | None = None
    is_nested: bool = False  # whether the item is a file that came out of the one before


def read(f: Any, reading: Reading) -> Contents:
    """The contents of whatever `f` is. No tensor's data is read."""
    if sys.byteorder != "little":
        raise UnsupportedError("ptfmt runs only on little-endian machines")
    reading.read_source = _read_source
    try:
        path = path_of(f)
        if path is None:
            return _read_source(reading.open(f), reading)
        reading.storage_options = options_of(f, reading.storage_options)
        return _read_from(_locate(path, reading), reading)
    except Error as error:
        raise error.at(file=display_name(f)) from None


def _read_source(source: Source, reading: Reading) -> Contents:
    return _read_from(_InHand(source), reading)


def _read_from(place: _InHand, reading: Reading) -> Contents:
    file = None  # the innermost, unless the path leads on into it
    with ExitStack() as outer_files:
        while True:
            item = place.item
            if place.is_nested:
                outer_files.enter_context(reading.nested())
                outer_files.enter_context(located(file=item.name))
            try:
                if isinstance(item, Bundle):
                    found = _open_bundle(item, place.path, reading)
                else:
                    file = None if place.path else item
                    found = _open_in_folder(item, place.path, place.beside, reading)
            except CorruptError as error:
                is_salvage = reading.context.lost_storage is not None
                if file is None or not is_salvage:
                    raise
                return _recover(file, error, reading)
            if isinstance(found, Contents):
                return found
            place = found


def _recover(source: Source, refusal: CorruptError, reading: Reading) -> Contents:
    """What is left of a damaged file, if its format's structure can outlast damage."""
    format = format_of_source(source)
    if format is None or not format.recovery:
        raise refusal
    _refuse_further_saves(source, reading, 0)
    contents: Contents | None = None
    with suppress(CorruptError):
        contents = imported(format.recovery)(source, reading)
    if contents is None:
        cause = f"nothing of it can be salvaged, as its structure is not whole: {refusal._problem}"
        raise CorruptError(cause, file=refusal.file, place=refusal.place) from None
    if 0 < source.consumed < source.size:  # Only recovery could tell where a damaged save ends.
        _refuse_further_saves(source, reading, source.consumed)
    return contents


# Where a path leads


def _locate(path: str, reading: Reading) -> _InHand:
    """The file or folder that a path leads to, or into."""
    if path.endswith(".distcp"):  # Its content is that of zips in a row.
        raise NotACheckpointError(
            "this is one part of a distributed checkpoint", advice="open its folder"
        )
    outer, inner = split_chain(path, reading.storage_options) or (path, "")
    try:
        source = reading.open(outer)
    except IsADirectoryError:
        return _InHand(_folder(outer, reading), inner)
    except OSError as error:
        # Windows calls a name with a "*" invalid.
        is_absent = isinstance(error, (FileNotFoundError, NotADirectoryError))
        # A bucket that may not be listed refuses a key that is absent.
        is_absent |= isinstance(error, PermissionError) and is_url(path)
        if inner or not (is_absent or error.errno == errno.EINVAL):
            raise
        outer, inner = split_member(path) or _split_pattern(path)
        if not inner:
            raise
        return _locate(outer, reading)._replace(path=inner, beside=None)
    if reading.reads_all and not inner:
        source.expect_full_read()

    def beside() -> tuple[Bundle, str]:
        folder, name = split_name(path)
        return _folder(folder, reading, source), name

    return _InHand(source, inner, beside)


def _split_pattern(path: str) -> tuple[str, str]:
    """The folder and the pattern in a path such as "run/rank*/model.pt"."""
    names: list[str] = []
    while "*" in display_name(path):
        path, name = split_name(path)
        if not name:
            break
        names.insert(0, name)
    return path, "/".join(names)


def _folder(path: str, reading: Reading, beside: Source | None = None) -> Bundle:
    from .._containers.folder import Folder

    return Folder(open_folder(path, reading.storage_options, beside), reading)


# A turn with a file in hand


def _open_in_folder(
    source: Source, path: str, beside: Beside | None, reading: Reading
) -> _InHand | Contents:
    try:
        return _open_file(source, path, beside, reading)
    except (CorruptError, NotACheckpointError) as error:
        if beside is None:
            raise
        from .neighbours import explain

        raise explain(error, *beside(), reading) from None


def _open_file(
    source: Source, path: str, beside: Beside | None, reading: Reading
) -> _InHand | Contents:
    format = format_of_source(source)
    if format in table.APPENDABLE and path and re.fullmatch("[0-9]{1,9}", path):
        from .saves import numbered_save

        save = numbered_save(source, int(path), reading)
        if save is not None:
            return _InHand(save)
    if format is table.ZIP_ARCHIVE:
        return _unzip(source, path, reading)
    if format is not None and format.form is Form.COMPRESSED:
        return _InHand(_decompress(source, format.name, reading), path, beside, is_nested=True)
    if format is not None and not source.pinned:  # No checksum would show that it has changed.
        return _InHand(reading.hold(source.pin()), path, beside)
    if format is table.TAR_ARCHIVE:
        from .._containers.tar import TarBundle

        return _InHand(TarBundle(source, reading), path)
    if path:
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder or an archive", source.name)
    if format is None:
        from .damage.diagnosis import diagnose

        raise diagnose(head_of(source))
    if format is table.PLAIN_PICKLE and beside is not None:
        # The main pickle of a checkpoint that is a folder stands for the whole folder.
        folder, name = beside()
        if name in (PICKLE, *table.DISTRIBUTED_INDEXES) and format_of_bundle(folder):
            return _InHand(folder)
    return _read_file(source, format, beside, reading)


def _read_file(source: Source, format: Format, beside: Beside | None, reading: Reading) -> Contents:
    if format.form is Form.INDEX:
        return format.read(source, beside()[0] if beside else None, reading)
    try:
        contents = format.read(source, reading)
    except TrailingBytes as error:
        advice = _several_saves(source, reading, error.end) or error._advice
        raise UnsupportedError(error._problem, advice=advice) from None
    is_in_turn = reading.in_turn and source is reading.file_object
    if 0 < source.consumed < source.size and not is_in_turn:
        _refuse_further_saves(source, reading, source.consumed)
    return contents


def _several_saves(source: Source, reading: Reading, first_end: int = 0) -> str | None:
    from .saves import several_saves

    return several_saves(source, reading, first_end)


def _refuse_further_saves(source: Source, reading: Reading, first_end: int) -> None:
    """Other bytes after a checkpoint are let be, as torch lets them be."""
    several = _several_saves(source, reading, first_end)
    if several is not None:
        source.consumed = 0  # A file object is put back where it stood.
        raise UnsupportedError(several)


def _decompress(source: Source, method: str, reading: Reading) -> Source:
    from .._io.compression import chunks_of, whole_file
    from .._io.temporary import spool

    def pieces() -> Iterator[bytes]:
        for piece in whole_file(method, chunks_of(source)):
            reading.budget.work(Steps.COMPRESSED_PIECE, "decompressing")
            reading.budget.expand(len(piece), "the decompressed file")
            yield piece

    try:
        return reading.hold(spool(pieces(), source.name, placed=False))
    except CorruptError as error:
        raise error.at(place=f"{source.size:,} bytes of {method}") from None


def _unzip(source: Source, path: str, reading: Reading) -> _InHand | Contents:
    """The checkpoint in an archive's top folder, or else all its records."""
    archive = _archive_of(source, reading)
    entries = archive.directory
    if not source.pinned and not (reading.verify and entries.has_every_crc):
        return _InHand(reading.hold(source.pin()), path)
    if not source.remote:
        archive.check_names(_USUAL_RECORDS)
    bundle = ZipBundle(archive, reading, partial(_needs_its_crc, reading))
    if path or not entries.top_folder or entries.names[0].endswith(".npy"):
        return _InHand(bundle, path)
    top = bundle.within(entries.top_folder)
    format = format_of_bundle(top)
    if format is not None:
        return _read_bundle(top, format, reading)
    # torch closes the archive even after an error, and so writes its last records alone.
    if "version" in top and _USUAL_RECORDS.issuperset(top.names()):
        raise NotACheckpointError(
            "the torch.save that made this file failed before it wrote anything, most often "
            "on an object that cannot be pickled",
            advice="nothing can be salvaged, so use an earlier checkpoint",
        )
    return _InHand(bundle)


def _archive_of(source: Source, reading: Reading) -> Archive:
    try:
        archive = Archive(source, reading.budget)
    except MissingDirectory as error:
        from .damage.truncation import explain

        explained = explain(source, reading)
        several = None if explained else _several_saves(source, reading)
        if several is not None:
            raise CorruptError("more follows the end of the archive", advice=several) from None
        raise explained or error from None
    except MisplacedDirectory:
        several = _several_saves(source, reading)
        if several is not None:
            raise CorruptError("at least two archives were joined", advice=several) from None
        raise
    if archive.directory.end < source.size:
        _refuse_further_saves(source, reading, archive.directory.end)
    return archive


def _needs_its_crc(reading: Reading, member: Source) -> bool:
    """Whether a member of a zip has no CRCs inside, and gives values as soon as it is opened."""
    format = format_of_source(member)
    if format in (table.INDEX, table.PLAIN_PICKLE, table.LEGACY_STREAM):
        return True
    return reading.reads_all and format is not table.ZIP_ARCHIVE


# A turn with a bundle in hand


def _open_bundle(bundle: Bundle, path: str, reading: Reading) -> _InHand | Contents:
    format = None if path else format_of_bundle(bundle)
    if format is not None:
        return _read_bundle(bundle, format, reading)

    from .folders import choose

    chosen = choose(bundle, path, reading)
    if isinstance(chosen, Contents):
        return chosen
    name, rest = chosen
    if name.endswith("/"):
        return _InHand(bundle.within(name))

    def beside() -> tuple[Bundle, str]:
        folder, slash, base = name.rpartition("/")
        return bundle.within(folder + slash), base

    return _InHand(bundle.source(name, pin=False), rest, beside, is_nested=True)


def _read_bundle(bundle: Bundle, format: Format, reading: Reading) -> Contents:
    contents = format.read(bundle, reading)
    if isinstance(bundle, ZipBundle):
        contents.records = bundle.records
        contents.root = bundle.root
    if bundle.swapped:
        from .byte_order import settle_widths  # Few files are big-endian.

        settle_widths(contents.tree, reading.limits)
    return contents
