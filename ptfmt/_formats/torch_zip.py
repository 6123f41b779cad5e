"""The zip format that `torch.save` has written since 1.6."""

from __future__ import annotations

import numpy as np

from .._containers.bundle import Bundle
from .._containers.zip import ZipBundle
from .._io.crc import crc32
from .._io.threads import PIECE
from .._pickling.read.unpickler import unpickle
from .._zip.records import PICKLE
from .reading import Contents, Reading


def read_torch_zip(bundle: Bundle, reading: Reading) -> Contents:
    pickle = bundle.read(PICKLE, "pickle_bytes")
    if isinstance(bundle, ZipBundle) and not bundle.archive.directory.has_every_crc:
        return _read_without_crcs(pickle, bundle, reading)
    tree, _ = unpickle(pickle, reading.context, bundle.storages("data/"))
    return Contents(tree, "zip")


def _read_without_crcs(pickle: bytes, bundle: ZipBundle, reading: Reading) -> Contents:
    """A skeleton has a CRC for its pickle. A file saved with torch's CRCs turned off has none."""
    entries = bundle.archive.directory
    lacking = (entries.crcs == 0) & (entries.sizes > 0)
    reserved = np.flatnonzero(lacking).tolist()
    unsealed = not lacking[bundle.index(bundle.root + PICKLE)] and not _match_zero(bundle, reserved)
    if unsealed and not reading.assume_complete:
        bundle.records.refuse(reserved)
    table = bundle.storages("data/")
    tree, _ = unpickle(pickle, reading.context, table)
    stored = {key: storage for key, storage in table.by_key.items() if not storage._is_empty}
    indices = {storage: bundle.index(f"{bundle.root}data/{key}") for key, storage in stored.items()}
    return Contents(tree, "zip", bundle.records, indices, unsealed)


def _match_zero(bundle: ZipBundle, records: list[int]) -> bool:
    """Whether 0 is the true CRC of these, as of one in 2^32. Large ones are not read to tell."""
    archive = bundle.archive
    if archive.directory.sizes[records].sum() > PIECE:
        return False
    return not any(crc32(archive.head(index, archive.directory.size(index))) for index in records)
