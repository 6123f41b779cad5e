"""Telling a file's format from its content, and handing it to that format's reader."""

from __future__ import annotations

import sys
from typing import Any

from ..archive.reader import Archive
from ..archive.records import LOCAL_SIGNATURE
from ..errors import Error, NotACheckpointError, UnsupportedError
from ..files.opening import display_name
from .reading import Contents, Reading
from .torch_zip import read_torch_zip


def read(f: Any, reading: Reading) -> Contents:
    """The contents of whatever `f` is. No tensor's data is read."""
    if sys.byteorder != "little":
        raise UnsupportedError("ptfmt runs only on little-endian machines")
    try:
        source = reading.open(f)
        if source.read(0, min(source.size, 4)) != LOCAL_SIGNATURE:
            raise NotACheckpointError("this is not a checkpoint in any format that ptfmt reads")
        return read_torch_zip(Archive(source, reading.budget), reading)
    except Error as error:
        raise error.at(file=display_name(f)) from None
