"""Several saves into one file, as a loop of `torch.save` or `pickle.dump` leaves them.

Each is opened by adding its number to the path, as if it were a member of an archive.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress

from .._errors import CorruptError, Error, NotACheckpointError
from .._io.source import Source, Window
from .._io.threads import SPAN, ranges
from .._limits import Steps
from .._pickling.read.unpickler import unpickle
from .._text import quote
from .._zip.directory import Directory
from .._zip.records import END, END_SIGNATURE
from . import table
from .legacy import read_legacy
from .reading import Reading
from .table import HEAD, format_of_head


def several_saves(source: Source, reading: Reading) -> str | None:
    """A sentence on how many saves a file holds and how to open each, if there are several."""
    ends = _ends(source, reading)
    if len(ends) < 2:
        return None
    rest = source.size - ends[-1]
    more = f", and then {rest:,} more bytes" if rest else ""
    first, last = (quote(f"{source.name}/{number}") for number in (0, len(ends) - 1))
    return (
        f"the file holds {len(ends):,} saves in a row{more}. Open each by adding its number to "
        f"the path, from {first} to {last}"
    )


def numbered_save(source: Source, number: int, reading: Reading) -> Source | None:
    """One save of several, or None if the file is not several."""
    with suppress(Error):
        if Directory(source, reading.limits).end == source.size:
            return None
    ends = _ends(source, reading)
    if len(ends) < 2:
        return None
    if number >= len(ends):
        raise NotACheckpointError(f"the file's saves are numbered from 0 to {len(ends) - 1}")
    start = ends[number - 1] if number else 0
    return Window(source, start, ends[number] - start, f"{source.name}/{number}")


def _ends(source: Source, reading: Reading) -> list[int]:
    """Where each save ends, as far as they are whole."""
    ends = [0]
    with closing(Reading(lossless=False, limits=reading.limits)) as scratch, suppress(Error):
        scratch.read_source = reading.read_source
        scratch.budget.input_bytes = source.size
        while ends[-1] < source.size:
            scratch.budget.work(Steps.APPENDED_SAVE, "counting the saves")
            rest = Window(source, ends[-1], source.size - ends[-1])
            ends.append(ends[-1] + _first_length(rest, scratch))
    return ends[1:]


def _first_length(source: Source, reading: Reading) -> int:
    format = format_of_head(source.read(0, min(source.size, HEAD)))
    if format is table.ZIP_ARCHIVE:
        return _zip_length(source, reading)
    if format is not None and format.name == "legacy":
        read_legacy(source, reading)
        return source.consumed
    # A pickle of an early protocol has no signature if it is only a number or a string.
    return unpickle(source, reading.context)[1]


def _zip_length(source: Source, reading: Reading) -> int:
    """An archive ends at the first end record that fits it. Others may lie in its data."""
    for at in _end_records(source):
        reading.budget.work(Steps.APPENDED_SAVE, "counting the saves")
        with suppress(CorruptError):
            archive = Window(source, 0, min(at + END.size, source.size))
            return min(Directory(archive, reading.limits).end, source.size)
    raise CorruptError("the archive has no end")


def _end_records(source: Source) -> Iterator[int]:
    for start, stop in ranges(0, source.size, SPAN):
        block = source.read(start, min(stop + len(END_SIGNATURE) - 1, source.size) - start)
        at = block.find(END_SIGNATURE)
        while at >= 0:
            yield start + at
            at = block.find(END_SIGNATURE, at + 1)
