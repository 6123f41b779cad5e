"""From whatever the caller passed to the reader of its format.

An input is peeled until a checkpoint shows: a compressed file gives another source, an archive or
a folder gives a bundle, and a bundle is either a checkpoint itself or is searched for one. Every
module that the plain zip format does not need is imported only when it is reached.
"""

from __future__ import annotations

import errno
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..archive.directory import MissingDirectory
from ..archive.planner import PICKLE, SERIALIZATION_ID
from ..archive.reader import Archive
from ..containers.bundle import Bundle
from ..containers.zip import ZipBundle
from ..errors import CorruptError, Error, NotACheckpointError, UnsupportedError
from ..files.opening import display_name, open_folder, path_of, split_member, split_name
from ..files.source import Source
from .kinds import COMPRESSED, DISTRIBUTED_INDEXES, HEAD, kind_of_bundle, kind_of_head
from .reading import Contents, Reading
from .torch_zip import read_torch_zip

_PIECE_STEPS = 200
_USUAL_RECORDS = {
    *(PICKLE, SERIALIZATION_ID, ".format_version", ".storage_alignment", "byteorder", "version")
}

Beside = Callable[[], tuple[Bundle, str]]
"""Gives the folder that a file is in, and the file's name there."""


def read(f: Any, reading: Reading) -> Contents:
    """The contents of whatever `f` is. No tensor's data is read."""
    if sys.byteorder != "little":
        raise UnsupportedError("ptfmt runs only on little-endian machines")
    try:
        path = path_of(f)
        return read_source(reading.open(f), reading) if path is None else _read_path(path, reading)
    except Error as error:
        raise error.at(file=display_name(f)) from None


def _read_path(path: str, reading: Reading) -> Contents:
    if path.endswith(".distcp"):  # its content is that of zips in a row
        raise NotACheckpointError("this is one part of a distributed checkpoint; open its folder")
    member = ""
    try:
        source = reading.open(path)
    except IsADirectoryError:
        return _read_bundle(_folder(path, reading), reading)
    except (FileNotFoundError, NotADirectoryError):
        inside = split_member(path)
        if inside is None:
            raise
        source, member = reading.open(inside[0]), inside[1]

    def beside() -> tuple[Bundle, str]:
        folder, name = split_name(path)
        return _folder(folder, reading), name

    return read_source(source, reading, member, None if member else beside)


def _folder(path: str, reading: Reading) -> Bundle:
    from ..containers.folder import Folder

    return Folder(open_folder(path, reading.storage_options), reading)


def read_source(
    source: Source, reading: Reading, member: str = "", beside: Beside | None = None
) -> Contents:
    """`member` is a path inside the source, which must then be an archive."""
    head = source.read(0, min(source.size, HEAD))
    kind = kind_of_head(head)
    if kind == "zip":
        return _read_zip(source, reading, member)
    if kind in COMPRESSED:
        with reading.nested():
            return read_source(_decompress(source, kind, reading), reading, member, beside)
    if kind is not None and not source.pinned:  # no checksum would show that it has changed
        return read_source(reading.hold(source.pin()), reading, member, beside)
    if kind == "tar":
        return _read_tar(source, reading, member)
    if member:
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder or an archive", source.name)
    return _read_flat(source, head, kind, reading, beside)


def _read_flat(
    source: Source, head: bytes, kind: str | None, reading: Reading, beside: Beside | None
) -> Contents:
    if kind == "safetensors":
        from .safetensors import read_safetensors

        return read_safetensors(source, reading)
    if kind == "legacy":
        from .legacy import read_legacy

        return read_legacy(source, reading)
    if kind == "json":
        from .shards import read_index

        return read_index(source, beside()[0] if beside else None, reading)
    if kind == "pickle":
        from .plain_pickle import read_plain_pickle

        folder, name = beside() if beside else (None, "")
        if folder and name in (PICKLE, *DISTRIBUTED_INDEXES) and kind_of_bundle(folder):
            return _read_bundle(folder, reading)
        return read_plain_pickle(source, reading)
    from .damage.diagnosis import diagnose

    raise diagnose(head)


def _decompress(source: Source, kind: str, reading: Reading) -> Source:
    from ..files.compression import chunks_of, whole_file
    from ..files.temporary import spool

    def pieces() -> Iterator[bytes]:
        for piece in whole_file(kind, chunks_of(source)):
            reading.budget.work(_PIECE_STEPS, "decompressing")  # a stream may be a few bytes long
            reading.budget.expand(len(piece), "the decompressed file")
            yield piece

    try:
        return reading.hold(spool(pieces(), source.name, placed=False))
    except CorruptError as error:
        raise error.at(place=f"{source.size:,} bytes of {kind}") from None


def _read_tar(source: Source, reading: Reading, member: str) -> Contents:
    from ..containers.tar import TarBundle, tar_members
    from .legacy import MEMBERS, read_tar

    members = tar_members(source, reading.budget)
    if not member and ("sys_info" in members or members.keys() >= set(MEMBERS)):
        return read_tar(members, reading)
    return _read_bundle(TarBundle(source, members, reading), reading, member)


def _read_zip(source: Source, reading: Reading, member: str) -> Contents:
    try:
        archive = Archive(source, reading.budget)
    except MissingDirectory as error:
        from .damage.truncation import explain

        raise explain(source, reading.limits) or error from None
    entries = archive.directory
    if not source.pinned and not (reading.verify and entries.crcs[entries.sizes > 0].all()):
        return _read_zip(reading.hold(source.pin()), reading, member)
    bundle = ZipBundle(archive, reading)
    if not source.remote:
        archive.check_names(_USUAL_RECORDS)
    if not member and entries.names and not entries.names[0].endswith(".npy"):
        top = bundle.within(entries.top_folder)
        if kind_of_bundle(top):
            return _read_bundle(top, reading)
    from .npy import arrays_in, read_npz

    arrays = None if member else arrays_in(archive)
    return (
        read_npz(bundle.records, arrays, reading)
        if arrays
        else _read_bundle(bundle, reading, member)
    )


def _read_bundle(bundle: Bundle, reading: Reading, member: str = "") -> Contents:
    kind = None if member else kind_of_bundle(bundle)
    if kind is None:
        from ..containers.searching import follow, only_candidate

        name, rest = follow(bundle, member) if member else (only_candidate(bundle), "")
        return _read_member(bundle, name, rest, reading)
    contents = _reader(kind)(bundle, reading)
    if isinstance(bundle, ZipBundle):
        contents.records = bundle.records
    if bundle.swapped:
        from .byte_order import settle_widths

        settle_widths(contents.tree, reading.limits)
    return contents


def _reader(kind: str) -> Callable[[Bundle, Reading], Contents]:
    if kind == "torchscript":
        from .torchscript import read_torchscript

        return read_torchscript
    if kind == "pt2":
        from .export import read_export

        return read_export
    if kind == "distributed":
        from .distributed import read_distributed

        return read_distributed
    if kind == "package":
        raise UnsupportedError(
            "this is a torch.package archive, whose own code builds its objects. If you trust "
            "it, load it with torch.package.PackageImporter, and save the model's state_dict"
        )
    return read_torch_zip


def _read_member(bundle: Bundle, name: str, rest: str, reading: Reading) -> Contents:
    """`name` is a member or a folder, and `rest` a path inside a member that is an archive."""
    if name.endswith("/"):
        return _read_bundle(bundle.within(name), reading)
    folder, slash, base = name.rpartition("/")
    with reading.nested():
        source = bundle.source(name, pin=False)
        try:
            return read_source(source, reading, rest, lambda: (bundle.within(folder + slash), base))
        except Error as error:
            raise error.at(file=source.name) from None
