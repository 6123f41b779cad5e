"""The files in a tar archive, as a bundle. `tarfile` reads the headers, and nothing else."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator

from .._errors import FETCH_AGAIN, CorruptError, Error, UnsupportedError
from .._io.folders import stays_inside
from .._io.source import Source, Window
from .._limits import Budget, Steps
from .._text import quote
from .bundle import Bundle
from .downloads import cut_short
from .inputs import Inputs

_BLOCK = tarfile.BLOCKSIZE
_MAX_PADDING = tarfile.RECORDSIZE + _BLOCK  # two blocks of zeros, and the rest of their record


class TarBundle(Bundle):
    part = "member"

    def __init__(self, source: Source, inputs: Inputs) -> None:
        super().__init__(source.name, inputs)
        self.remote = source.remote
        self._source = source
        self._members: dict[str, tarfile.TarInfo] = {}
        for member in _regular_files(source, inputs.budget):
            name = member.name.lstrip("/").removeprefix("./")
            if name in self._members:
                raise CorruptError(f"the tar archive has two members named {quote(name)}")
            if stays_inside(name):
                self._members[name] = member
            inputs.limits.check("zip_entries", len(self._members), "the number of members")

    def _paths(self) -> Iterator[str]:
        return (path for path in self._members if path.startswith(self.root))

    def _size(self, path: str) -> int | None:
        return self._members[path].size if path in self._members else None

    def _open(self, path: str) -> Source:
        member, name = self._members[path], f"{self.name}/{path}"
        if member.issparse():
            advice = "unpack the archive, and open what is inside"
            raise UnsupportedError("tar left out its runs of zeros", file=name, advice=advice)
        # Its bytes were counted with the archive's.
        return Window(self._source, member.offset_data, member.size, name)


def _regular_files(source: Source, budget: Budget) -> list[tarfile.TarInfo]:
    files = []
    end = 0  # of the last member that could be read
    try:
        archive = tarfile.TarFile(fileobj=_Headers(source, budget), encoding="utf-8")
        for member in archive:
            budget.work(Steps.DICT_ITEMS * len(member.pax_headers), "listing a tar archive")
            if member.size < 0:
                raise tarfile.HeaderError
            end = archive.offset
            if source.size < end + _BLOCK:  # A cut between two members would hide the later ones.
                raise cut_short(source.size, end + _BLOCK, "at least ")
            if member.isreg():
                files.append(member)
        # tarfile takes a damaged header for the end, which should be a block of zeros.
        if any(source.read(end, _BLOCK)):
            raise tarfile.HeaderError
    except Error:
        raise
    except (tarfile.TarError, ValueError, IndexError, RecursionError):
        raise CorruptError(
            f"the tar header at byte {end:,} is damaged or cut short", advice=FETCH_AGAIN
        ) from None
    padding = source.read(end, min(source.size - end, _MAX_PADDING + _BLOCK))
    if b"ustar" in padding:  # tarfile stops at the end of the first.
        raise CorruptError(
            "at least two tar archives were joined", advice="unpack them with tar --ignore-zeros"
        )
    return files


class _Headers(io.RawIOBase):
    """A source as the file object from which `tarfile` reads headers, under the budget."""

    def __init__(self, source: Source, budget: Budget) -> None:
        self._source = source
        self._budget = budget
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._source.size)
        size = max(min(size, self._source.size - start), 0)
        self._budget.limits.check("name_bytes", size // 4, "a tar header")
        # Before Python 3.12.6, the time to parse an extended header grows with its square.
        self._budget.work(Steps.TAR_HEADER + size * size // 256, "listing a tar archive")
        # tarfile reads the byte before a header first. One request should bring both.
        self._source.prefetch(start, start + size + _BLOCK)
        self._position += size
        return self._source.read(start, size)
