"""From a set of files to the reader of its kind."""

from __future__ import annotations

from ..._containers.bundle import Bundle
from ..._containers.training_folders import FileSet, Kind, is_state
from ..._text import quote_all
from ..reading import Contents, Reading
from .hugging_face import read_safetensors_ranks, read_shards
from .saved import read_saved_ranks
from .zero import read_zero

_READERS = {
    Kind.ZERO: read_zero,
    Kind.SAFETENSORS: read_safetensors_ranks,
    Kind.SHARDS: read_shards,
    Kind.RANKS: read_saved_ranks,
    Kind.NUMBERED: read_saved_ranks,
}


def read_ranks(bundle: Bundle, found: FileSet, reading: Reading) -> Contents:
    reading.limits.check("shards", len(found.files), "the number of files")
    contents = _READERS[found.kind](bundle, found, reading)
    if found.beside:
        sentence = f"the folder's other files are not read: {quote_all(found.beside)}"
        if all(map(is_state, found.beside)):
            contents.remarks.append(sentence)
        else:  # They may have weights too.
            contents.warnings.append(sentence)
    return contents
