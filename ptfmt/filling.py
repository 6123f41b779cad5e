"""What an open checkpoint knows about the parts of a skeleton that are filled."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from .errors import UnsealedWarning, UnsupportedError
from .formats.reading import Contents
from .model.base import BaseTensor
from .text import escape


class Fills:
    """The fill state of a file with no journal: nothing is known to be missing."""

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        return []

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def attach_fills(contents: Contents, name: str, *, writable: bool) -> Fills:
    """Look at whether `contents` is a skeleton, before any of its tensors is used."""
    if writable:
        raise UnsupportedError("only a skeleton can be opened with mode 'r+'", file=name)
    if contents.unsealed:
        warnings.warn(
            f"{escape(name)} is a skeleton that was never finalized: unfilled parts read as zeros",
            UnsealedWarning,
            stacklevel=4,
        )
    return Fills()
