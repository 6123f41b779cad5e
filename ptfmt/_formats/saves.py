"""Several saves into one file, as a loop of `torch.save` or `pickle.dump` leaves them.

Each is opened by adding its number to the path, as if it were a member of an archive. The file as a
whole is refused, since its first save would pass for all of it.
"""

from __future__ import annotations

import sys
from contextlib import closing, suppress

from .._errors import CorruptError, Error, NotACheckpointError
from .._io.source import Source, Window
from .._limits import Steps
from .._pickling.read.unpickler import unpickle
from .._text import quote_path
from .._zip.directory import archive_end, find_signatures
from .._zip.records import END, END_SIGNATURE
from . import table
from .legacy import read_legacy
from .reading import Reading
from .table import Form, format_of_source


def several_saves(source: Source, reading: Reading, first_end: int = 0) -> str | None:
    """A sentence on how to open each save, if another follows the first, even in part.

    `first_end` is where the first ends, if that is known. A remote file's saves are not counted,
    since all of it might have to be fetched.
    """
    if source.remote and not first_end:
        return None
    if source.remote and _begins_a_save(source, first_end):
        ends = [first_end]
    else:
        ends = _ends(source, reading, first_end)
    if not _are_several(source, ends):
        return None
    rest = source.size - ends[-1]
    first, last = (quote_path(f"{source.name}/{number}") for number in (0, len(ends) - 1))
    if len(ends) == 1:
        held, paths = f"a save, and then {rest:,} bytes that begin as another does", f"from {first}"
    else:
        more = f", and then {rest:,} more bytes" if rest else ""
        held, paths = f"{len(ends):,} saves in a row{more}", f"from {first} to {last}"
    if source.name.startswith("<"):  # such as <bytes>
        paths = "from 0, once it is a file with a path"
    return f"the file holds {held}. Open each by adding its number to the path, {paths}"


def numbered_save(source: Source, number: int, reading: Reading) -> Source | None:
    """One save of several, or None if the file is not several."""
    with suppress(Error):
        if archive_end(source) == source.size:
            return None
    ends = _ends(source, reading, most=number + 2)
    if not _are_several(source, ends):
        return None
    if number >= len(ends):
        raise NotACheckpointError(f"the file's whole saves are numbered from 0 to {len(ends) - 1}")
    start = ends[number - 1] if number else 0
    return Window(source, start, ends[number] - start, f"{source.name}/{number}")


def _are_several(source: Source, ends: list[int]) -> bool:
    return len(ends) > 1 or (len(ends) == 1 and _begins_a_save(source, ends[0]))


def _begins_a_save(source: Source, offset: int) -> bool:
    format = format_of_source(Window(source, offset, source.size - offset))
    return format is not None and (format is table.ZIP_ARCHIVE or format.form is Form.FILE)


def _ends(
    source: Source, reading: Reading, first_end: int = 0, most: int = sys.maxsize
) -> list[int]:
    """Where each save ends, as far as they are whole, or as far as the first `most` go."""
    ends = [first_end] if first_end else []
    position = first_end
    with closing(reading.trial()) as trial, suppress(Error):
        while position < source.size and len(ends) < most:
            trial.budget.work(Steps.APPENDED_SAVE, "counting the saves")
            position += _first_length(Window(source, position, source.size - position), trial)
            ends.append(position)
    return ends


def _first_length(source: Source, reading: Reading) -> int:
    format = format_of_source(source)
    if format is table.ZIP_ARCHIVE:
        return _zip_length(source, reading)
    if format is table.LEGACY_STREAM:
        read_legacy(source, reading)
        return source.consumed
    # A pickle of an early protocol has no signature if it is only a number or a string.
    return unpickle(source, reading.context)[1]


def _zip_length(source: Source, reading: Reading) -> int:
    """An archive ends at the first end record that fits it. Others may lie in its data."""
    for _, at in find_signatures(source, END_SIGNATURE):
        reading.budget.work(Steps.APPENDED_SAVE, "counting the saves")
        with suppress(Error):
            archive = Window(source, 0, min(at + END.size, source.size))
            return min(archive_end(archive), source.size)
    raise CorruptError("the archive has no end")
