"""What an open checkpoint asks about the parts of it that are filled."""

from __future__ import annotations

from collections.abc import Mapping

from ..archive.reader import Archive
from ..tensors.base import BaseTensor


def lacks_crcs(archive: Archive) -> bool:
    return not archive.directory.crcs[archive.directory.sizes > 0].all()


class Fills:
    """The answers for a file that is not a skeleton: nothing is missing."""

    journalled = False

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        return []

    def filled_bytes(self) -> tuple[int, int]:
        """How many of the reserved bytes are known to be filled, and how many there are."""
        return 0, 0

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass
