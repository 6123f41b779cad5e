"""The zip format that `torch.save` has written since 1.6."""

from __future__ import annotations

from .._containers.bundle import Bundle
from .._containers.zip import ZipBundle
from .._pickling.read.unpickler import unpickle
from .._zip.records import PICKLE
from .reading import Contents, Reading


def read_torch_zip(bundle: Bundle, reading: Reading) -> Contents:
    pickle = bundle.read(PICKLE, "pickle_bytes")
    table = bundle.storages("data/")
    tree, _ = unpickle(pickle, reading.context, table)
    if not isinstance(bundle, ZipBundle):
        return Contents(tree, "zip")
    entries = bundle.archive.directory
    if entries.has_every_crc:
        return Contents(tree, "zip", bundle.records)
    lacking = (entries.crcs == 0) & (entries.sizes > 0)
    stored = {key: storage for key, storage in table.by_key.items() if not storage._is_empty}
    indices = {storage: bundle.index(f"{bundle.root}data/{key}") for key, storage in stored.items()}
    unsealed = not lacking[bundle.index(bundle.root + PICKLE)]
    return Contents(tree, "zip", bundle.records, indices, unsealed)
