"""The files in a tar archive, as a bundle."""

from __future__ import annotations

from collections.abc import Iterator

from ..files.folders import Files
from ..files.source import Source, Window
from ..formats.diagnosis import cut_short
from ..formats.reading import Reading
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
