"""From whatever the caller passed to the reader of its format.

An input is unwrapped until a checkpoint shows: a compressed file gives another source, an archive
or a folder gives a bundle, and a bundle is either a checkpoint itself or is searched for one. Every
module that the plain zip format does not need is imported only when it is reached.
"""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._containers.bundle import Bundle, Likeness
from .._containers.zip import ZipBundle
from .._errors import CorruptError, Error, NotACheckpointError, UnsupportedError, located
from .._io.opening import (
    display_name,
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
from .table import HEAD, Form, Format, format_of_bundle, format_of_head, imported, recognise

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
        return _read_path(path, reading)
    except Error as error:
        raise error.at(file=display_name(f)) from None


def recover(source: Source, reading: Reading) -> Contents | None:
    """What is left of a damaged file, or None if its format's structure cannot outlast damage."""
    reading.read_source = _read_source
    format = format_of_head(_head(source))
    if format is None or not format.recovery:
        return None
    contents: Contents | None = imported(format.recovery)(source, reading)
    return contents


def _head(source: Source) -> bytes:
    return source.read(0, min(source.size, HEAD))


def _run_reader(format: Format, *arguments: object) -> Contents:
    contents: Contents = imported(format.reader)(*arguments)
    return contents


def _read_path(path: str, reading: Reading) -> Contents:
    if path.endswith(".distcp"):  # Its content is that of zips in a row.
        raise NotACheckpointError(
            "this is one part of a distributed checkpoint", advice="open its folder"
        )
    chain = split_chain(path, reading.storage_options)
    if chain is not None:
        return _read_chain(path, *chain, reading)
    member = ""
    try:
        source = reading.open(path)
    except IsADirectoryError:
        return _read_bundle(_folder(path, reading), reading)
    except (FileNotFoundError, NotADirectoryError):
        inside = split_member(path)
        if inside is None:
            raise
        archive, member = inside
        source = reading.open(archive)
    if reading.reads_all:
        source.expect_full_read()

    def beside() -> tuple[Bundle, str]:
        folder, name = split_name(path)
        return _folder(folder, reading), name

    return _read_source(source, reading, member, None if member else beside)


def _read_chain(url: str, archive: str, member: str, reading: Reading) -> Contents:
    """To fsspec, a member that is not there is a missing file."""
    from .._containers.searching import MissingMember

    try:
        return _read_source(reading.open(archive), reading, member)
    except MissingMember as error:
        raise FileNotFoundError(errno.ENOENT, error._problem, display_name(url)) from None


def _folder(path: str, reading: Reading) -> Bundle:
    from .._containers.folder import Folder

    return Folder(open_folder(path, reading.storage_options), reading)


def _read_source(
    source: Source, reading: Reading, member: str = "", beside: Beside | None = None
) -> Contents:
    """`member` is a path inside the source, which must then be an archive."""
    head = _head(source)
    format = format_of_head(head)
    if member and format is not None and re.fullmatch("[0-9]{1,9}", member):
        from .saves import numbered_save

        can_repeat = format is table.ZIP_ARCHIVE or format.name in ("legacy", "pickle")
        save = numbered_save(source, int(member), reading) if can_repeat else None
        if save is not None:
            return _read_source(save, reading)
    if format is table.ZIP_ARCHIVE:
        return _read_zip(source, reading, member)
    if format is not None and format.form is Form.COMPRESSED:
        with reading.nested():
            return _read_source(_decompress(source, format.name, reading), reading, member, beside)
    if format is not None and not source.pinned:  # No checksum would show that it has changed.
        return _read_source(reading.hold(source.pin()), reading, member, beside)
    if format is table.TAR_ARCHIVE:
        return _read_tar(source, reading, member)
    if member:
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder or an archive", source.name)
    if format is None:
        from .damage.diagnosis import diagnose

        raise diagnose(head)
    return _read_file(source, format, reading, beside)


def _read_file(source: Source, format: Format, reading: Reading, beside: Beside | None) -> Contents:
    if format.form is Form.INDEX:
        return _run_reader(format, source, beside()[0] if beside else None, reading)
    if format is table.PLAIN_PICKLE and beside is not None:
        # The main pickle of a checkpoint that is a folder stands for the whole folder.
        folder, name = beside()
        if name in (PICKLE, *table.DISTRIBUTED_INDEXES) and format_of_bundle(folder):
            return _read_bundle(folder, reading)
    try:
        contents = _run_reader(format, source, reading)
    except TrailingBytes as error:
        several = _several_saves(source, reading)
        raise UnsupportedError(error._problem, advice=several or error._advice) from None
    if 0 < source.consumed < source.size:
        _remark_on_later_saves(contents, source, reading)
    return contents


def _several_saves(source: Source, reading: Reading) -> str | None:
    """None also for a remote file, all of which might have to be fetched to tell."""
    from .saves import several_saves

    return None if source.remote else several_saves(source, reading)


def _remark_on_later_saves(contents: Contents, source: Source, reading: Reading) -> None:
    if reading.in_turn and not reading.context.lossless:  # `load` shows no remarks.
        return
    several = _several_saves(source, reading)
    contents.has_later_saves = several is not None or source.remote
    if several is not None:
        told = contents.remarks if reading.in_turn else contents.warnings
        told.append(f"only the first save is read, but {several}")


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


def _read_tar(source: Source, reading: Reading, member: str) -> Contents:
    from .._containers.tar import TarBundle, tar_members

    members = tar_members(source, reading.budget)
    format = None if member else recognise(members, Form.WHOLE_TAR)
    if format is not None:
        return _run_reader(format, members, reading)
    return _read_bundle(TarBundle(source, members, reading), reading, member)


def _read_zip(source: Source, reading: Reading, member: str) -> Contents:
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
        if several is None:
            raise
        raise CorruptError("at least two archives were joined", advice=several) from None
    contents = _read_archive(archive, reading, member)
    if archive.directory.end < source.size:
        _remark_on_later_saves(contents, source, reading)
    return contents


def _read_archive(archive: Archive, reading: Reading, member: str) -> Contents:
    source = archive.source
    entries = archive.directory
    if not source.pinned:
        is_checked = reading.verify and entries.has_every_crc
        if not is_checked:
            return _read_zip(reading.hold(source.pin()), reading, member)
    bundle = ZipBundle(archive, reading, partial(_needs_its_crc, reading))
    if not source.remote:
        archive.check_names(_USUAL_RECORDS)
    if member:
        return _read_bundle(bundle, reading, member)
    if entries.names and not entries.names[0].endswith(".npy"):
        top = bundle.within(entries.top_folder)
        format = format_of_bundle(top)
        if format is not None:
            return _read_checkpoint(top, format, reading)
        if _is_failed_save(top):
            raise NotACheckpointError(
                "the torch.save that made this file failed before it wrote anything, most often "
                "on an object that cannot be pickled",
                advice="nothing can be salvaged, so use an earlier checkpoint",
            )
    format = recognise(bundle, Form.WHOLE_ZIP)
    if format is not None:
        return _run_reader(format, bundle, reading)
    return _read_bundle(bundle, reading)


def _is_failed_save(top: Bundle) -> bool:
    """torch closes the archive even after an error, and so writes its last records alone."""
    return "version" in top and all(name in _USUAL_RECORDS for name in top.names())


def _needs_its_crc(reading: Reading, member: Source) -> bool:
    """Whether a member of a zip will be read whole, and has no CRCs inside."""
    format = format_of_head(_head(member))
    if format is not None and format.form is Form.INDEX:
        return True
    return reading.reads_all and format is not table.ZIP_ARCHIVE


def _read_bundle(bundle: Bundle, reading: Reading, member: str = "") -> Contents:
    format = None if member else format_of_bundle(bundle)
    if format is not None:
        return _read_checkpoint(bundle, format, reading)

    from .._containers.searching import Recognisers, follow, only_candidate

    if member:
        name, rest = follow(bundle, member)
        return _read_member(bundle, name, rest, reading)
    recognisers = Recognisers(
        is_checkpoint=lambda folder: format_of_bundle(folder) is not None,
        head_bytes=HEAD,
        likeness=_likeness,
        shard_names=lambda index: imported(table.SHARD_NAMES)(index, reading),
    )
    found = only_candidate(bundle, recognisers)
    if isinstance(found, str):
        return _read_member(bundle, found, "", reading)
    contents: Contents = imported(table.RANKS)(bundle, found, reading)
    return contents


def _likeness(head: bytes) -> Likeness:
    format = format_of_head(head)
    if format is None:
        return Likeness.NONE
    if format.form is Form.INDEX:
        return Likeness.JSON
    if format is table.ZIP_ARCHIVE and b"/data.pkl" in head:
        return Likeness.CERTAIN
    if format.form is Form.FILE and format is not table.PLAIN_PICKLE:
        return Likeness.CERTAIN
    return Likeness.POSSIBLE


def _read_checkpoint(bundle: Bundle, format: Format, reading: Reading) -> Contents:
    contents = _run_reader(format, bundle, reading)
    if isinstance(bundle, ZipBundle):
        contents.records = bundle.records
        contents.root = bundle.root
    if bundle.swapped:
        from .byte_order import settle_widths  # Few files are big-endian.

        settle_widths(contents.tree, reading.limits)
    return contents


def _read_member(bundle: Bundle, name: str, rest: str, reading: Reading) -> Contents:
    """`name` is a member or a folder, and `rest` a path inside a member that is an archive."""
    if name.endswith("/"):
        return _read_bundle(bundle.within(name), reading)

    def beside() -> tuple[Bundle, str]:
        folder, slash, base = name.rpartition("/")
        return bundle.within(folder + slash), base

    with reading.nested():
        source = bundle.source(name, pin=False)
        with located(file=source.name):
            return _read_source(source, reading, rest, beside)
