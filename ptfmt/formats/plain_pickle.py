"""A file that `pickle.dump` wrote, with its tensors' bytes inside the pickle."""

from __future__ import annotations

import re

from ..errors import UnsupportedError
from ..files.source import Source
from ..pickling.read.unpickler import unpickle
from .reading import Contents, Reading

# Protocols 0 and 1 have no signature, so they are known by how a container or an object opens.
_OPENING = rb"\x80[\x02-\x05]|\(+[dl]p[01]\n|\(*[\]}]q[\0\1]|\(*c[A-Za-z_][\w.]*\n\w+\n[pq]"


def is_plain_pickle(head: bytes) -> bool:
    """Whether a file's first bytes can begin a pickle. Ask this after every other format."""
    return re.match(_OPENING, head) is not None


def read_plain_pickle(source: Source, reading: Reading) -> Contents:
    tree, end = unpickle(source, reading)
    # Giving only the first of several pickles would lose the rest without a word.
    if source.size - end > 2 or source.read(end, source.size - end).strip():
        raise UnsupportedError(
            f"{source.size - end:,} bytes follow the pickle that ends at byte {end:,}, so the "
            "file is either damaged or several things in a row, and ptfmt reads only one"
        )
    return Contents(tree, "pickle")
