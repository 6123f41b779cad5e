"""The files in a tar archive, as a bundle."""

from __future__ import annotations

from collections.abc import Iterator

from ..files.folders import Files
from ..files.source import Source, Window
from .folder import Folder
from .reading import Reading


class TarBundle(Folder):
    part = "member"

    def __init__(self, name: str, members: dict[str, Source], reading: Reading) -> None:
        super().__init__(_Members(name, members), reading)

    def _admit(self, source: Source) -> Source:
        return source  # its bytes were counted with the archive's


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
