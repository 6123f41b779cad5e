"""The files in a tar archive, as a bundle."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .._errors import CorruptError
from .._io.folders import stays_inside
from .._io.source import Source, Window
from .._limits import Budget, Steps
from .._text import quote
from .bundle import Bundle
from .downloads import cut_short
from .inputs import Inputs

_BLOCK = 512
_EXTENDED = re.compile(rb"(?m)^\d+ (path|size(?==\d{1,19}$))=(.*)$")
_PAX_HEADER, _LONG_NAME = b"x", b"L"
_REGULAR_FILE = (b"0", b"\0")


class TarBundle(Bundle):
    part = "member"

    def __init__(self, source: Source, members: dict[str, Source], inputs: Inputs) -> None:
        ends = (member.start - source.start + member.size for member in members.values())
        needed = max(ends, default=0) + _BLOCK
        if source.size < needed:  # A cut between two members would hide the later ones.
            raise cut_short(source.size, needed, "at least ")
        super().__init__(source.name, inputs)
        self._members = {name: member for name, member in members.items() if stays_inside(name)}

    def _paths(self) -> Iterator[str]:
        return (path for path in self._members if path.startswith(self.root))

    def _size(self, path: str) -> int | None:
        return self._members[path].size if path in self._members else None

    def _open(self, path: str) -> Source:
        member = self._members[path]  # Its bytes were counted with the archive's.
        return Window(member, 0, member.size, f"{self.name}/{path}")


def tar_members(source: Source, budget: Budget) -> dict[str, Source]:
    """The regular files of any tar archive, by name."""
    members: dict[str, Source] = {}
    extended: dict[bytes, bytes] = {}  # what earlier headers say of the next member
    position = 0
    while position < source.size:
        header = source.read(position, _BLOCK)
        if not any(header):
            break
        budget.work(Steps.TAR_HEADER, "listing a tar archive")
        if _number(header[148:156]) != sum(header[:148] + b" " * 8 + header[156:]):
            raise CorruptError(f"the tar header at byte {position:,} is damaged")
        kind, size = header[156:157], _number(header[124:136])
        if kind in (_PAX_HEADER, _LONG_NAME):
            budget.limits.check("name_bytes", size // 4, "a tar header")
            text = source.read(position + _BLOCK, size)
            if kind == _PAX_HEADER:
                extended.update(_EXTENDED.findall(text))
            else:
                extended[b"path"] = text
        else:
            size = int(extended.get(b"size", size))
            name = _name(header, extended)
            extended = {}
            if kind in _REGULAR_FILE:
                if name in members:
                    raise CorruptError(f"the tar archive has two members named {quote(name)}")
                members[name] = Window(source, position + _BLOCK, size)
                budget.limits.check("zip_entries", len(members), "the number of members")
        padding = -size % _BLOCK
        position += _BLOCK + size + padding
    return members


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    folder = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
    name = _text(extended.get(b"path", b"")) or f"{folder}/{_text(header[:100])}"
    return name.lstrip("/").removeprefix("./")


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "replace")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar's form for what octal cannot hold
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise CorruptError(f"a tar header has {quote(field)} in place of a number")
    return int(digits or b"0", 8)
