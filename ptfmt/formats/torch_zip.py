"""The zip format that `torch.save` has written since 1.6."""

from __future__ import annotations

from ..archive.planner import PICKLE
from ..pickling.unpickler import unpickle
from .bundle import Bundle
from .reading import Contents, Reading
from .zip_bundle import ZipBundle


def read_torch_zip(bundle: Bundle, reading: Reading) -> Contents:
    pickle = bundle.read(PICKLE, "pickle_bytes")
    table = bundle.storages("data/")
    tree, _ = unpickle(pickle, reading, table)
    if not isinstance(bundle, ZipBundle):
        return Contents(tree, "zip")
    entries = bundle.archive.directory
    lacking = (entries.crcs == 0) & (entries.sizes > 0)
    unsealed = bool(lacking.any()) and not lacking[bundle.index(bundle.root + PICKLE)]
    return Contents(tree, "zip", bundle.archive, list(table.by_key.values()), unsealed)
