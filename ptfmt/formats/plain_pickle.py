"""A file that `pickle.dump` wrote, with its tensors' bytes inside the pickle."""

from __future__ import annotations

from ..errors import UnsupportedError
from ..files.source import Source
from ..pickling.read.unpickler import unpickle
from .reading import Contents, Reading


def read_plain_pickle(source: Source, reading: Reading) -> Contents:
    tree, end = unpickle(source, reading.context)
    # Giving only the first of several pickles would lose the rest without a word.
    if source.size - end > 2 or source.read(end, source.size - end).strip():
        raise UnsupportedError(
            f"{source.size - end:,} bytes follow the pickle that ends at byte {end:,}, so the "
            "file is either damaged or several things in a row, and ptfmt reads only one"
        )
    return Contents(tree, "pickle")
