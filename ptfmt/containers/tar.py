"""The files in a tar archive, as a bundle."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..errors import CorruptError
from ..files.folders import Files
from ..files.source import Source, Window
from ..formats.damage.diagnosis import cut_short
from ..formats.reading import Reading
from ..limits import Budget
from ..text import quote
from .folder import Folder

_END_BLOCK = 512


class TarBundle(Folder):
    part = "member"

    def __init__(self, source: Source, members: dict[str, Source], reading: Reading) -> None:
        ends = (member.start - source.start + member.size for member in members.values())
        needed = max(ends, default=0) + _END_BLOCK
        if source.size < needed:  # cut between two members, which would hide the later ones
            raise cut_short(source.size, needed, "at least ")
        super().__init__(_Members(source.name, members), reading)

    def _open(self, path: str) -> Source:
        return self._files.open(path)  # its bytes were counted with the archive's


class _Members(Files):
    def __init__(self, name: str, members: dict[str, Source]) -> None:
        self.name = name
        self._members = members

    def names(self, below: str) -> Iterator[str]:
        return (name for name in self._members if name.startswith(below))

    def size(self, name: str) -> int | None:
        return self._members[name].size if name in self._members else None

    def open(self, name: str) -> Source:
        member = self._members[name]
        return Window(member, 0, member.size, f"{self.name}/{name}")


_BLOCK = 512


_HEADER_STEPS = 150


_EXTENDED = re.compile(rb"(?m)^\d+ (path|size(?==\d{1,19}$))=(.*)$")


def tar_members(source: Source, budget: Budget) -> dict[str, Source]:
    """The regular files of any tar archive, by name."""
    members: dict[str, Source] = {}
    extended: dict[bytes, bytes] = {}  # what earlier headers say of the next member
    position, limits = 0, budget.limits
    while position < source.size and any(header := source.read(position, _BLOCK)):
        budget.work(_HEADER_STEPS, "listing a tar archive")
        if _number(header[148:156]) != sum(header[:148] + b" " * 8 + header[156:]):
            raise CorruptError(f"the tar header at byte {position:,} is damaged")
        kind, size = header[156:157], _number(header[124:136])
        if kind in (b"x", b"L"):
            limits.check("name_bytes", size // 4, "a tar header")
            text = source.read(position + _BLOCK, size)
            extended.update(_EXTENDED.findall(text) if kind == b"x" else [(b"path", text)])
        else:
            size = int(extended.get(b"size", size))
            folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
            name = _text(extended.get(b"path", b"")) or f"{folder}/{_text(header[:100])}"
            name, extended = name.lstrip("/").removeprefix("./"), {}
            if kind in (b"0", b"\0"):
                if name in members:
                    raise CorruptError(f"the tar archive has two members named {quote(name)}")
                members[name] = Window(source, position + _BLOCK, size)
                limits.check("zip_entries", len(members), "the number of members")
        position += _BLOCK + size + -size % _BLOCK
    return members


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "replace")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar's form for what octal cannot hold
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise CorruptError(f"a tar header has {quote(field)} in place of a number")
    return int(digits or b"0", 8)
