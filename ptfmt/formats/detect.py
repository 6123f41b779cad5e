"""Telling a file's format from its content, and handing it to that format's reader."""

from __future__ import annotations

import sys
from typing import Any

from ..archive.directory import fold
from ..archive.reader import Archive
from ..archive.records import LOCAL_SIGNATURE
from ..errors import Error, NotACheckpointError, UnsupportedError
from ..files.opening import display_name
from ..files.source import Source
from .reading import Contents, Reading
from .torch_zip import read_torch_zip
from .zip_bundle import ZipBundle


def read(f: Any, reading: Reading) -> Contents:
    """The contents of whatever `f` is. No tensor's data is read."""
    if sys.byteorder != "little":
        raise UnsupportedError("ptfmt runs only on little-endian machines")
    try:
        return read_source(reading.open(f), reading)
    except Error as error:
        raise error.at(file=display_name(f)) from None


def read_source(source: Source, reading: Reading) -> Contents:
    if source.read(0, min(source.size, 4)) != LOCAL_SIGNATURE:
        raise NotACheckpointError("this is not a checkpoint in any format that ptfmt reads")
    archive = Archive(source, reading.budget)
    root = fold(archive.directory.names[0]).partition("/")[0] + "/"
    contents = read_torch_zip(ZipBundle(archive, reading).within(root), reading)
    if reading.swaps:
        from .byte_order import settle_widths

        settle_widths(contents.tree, reading.limits)
    return contents
