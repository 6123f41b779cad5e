"""What can become of a value on its way into a new file, and the words that report it."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence

from .._text import escape, quote, quote_all, shell_option
from .._tree.walk import Path, place_text

_MAX_NAMES = 8  # in one sentence


class Note(enum.Enum):
    """Each value is the start of a sentence that ends in names."""

    DROPPED = "left out, as the target cannot hold them"
    SIMPLIFIED = "foreign objects reduced to the data that they hold"
    UNWRAPPED = "wrapper subclasses written as the tensors inside them"
    UNMARKED = "dynamic-shape marks removed, as they need torch._dynamo to load"
    ARRAY = "numpy arrays written as tensors"
    STORAGE = "data that is in no tensor has no known shape, and converts as a vector"
    EMBEDDED = "checkpoints that are held as bytes are copied, and not rounded"
    COPIED = "tensors that shared memory with another, written as copies"
    PARAMETER = "being a Parameter is not kept"
    REQUIRES_GRAD = "requires_grad is not kept"
    DEVICE = "the device tag is not kept"
    SUBCLASS = "the subclass is not kept"
    KEY = "names that cannot say their keys"
    VERSIONS = ""  # A state_dict's `_metadata` is left out. No reader of flat names expects it.


def sentences(noted: Mapping[Note, Mapping[str, Path]]) -> Iterator[str]:
    """One for each note. It is given the names that have it, each with its path."""
    for note in Note:
        paths = noted.get(note)
        if not (paths and note.value):
            continue
        if note is Note.KEY:
            yield f"{note.value}: {_with_places(list(paths.items()))}"
        elif note is Note.EMBEDDED:
            key = shell_option("--key", next(iter(paths)))
            advice = f"'ptfmt convert' reads the first with {key}"
            yield f"{note.value}: {quote_all(paths, _MAX_NAMES)}; {advice}"
        else:
            yield f"{note.value}: {quote_all(paths, _MAX_NAMES)}"


def _with_places(paths: Sequence[tuple[str, Path]]) -> str:
    first = paths[:_MAX_NAMES]
    text = ", ".join(f"{quote(name)} was {escape(place_text(path))}" for name, path in first)
    others = len(paths) - len(first)
    return f"{text} and {others:,} more" if others else text
