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
    source = guard = None
    reserved: list[int] = []
    if isinstance(bundle, ZipBundle):
        source, reserved = bundle.archive.source, _reserved_records(bundle)
        guard = reading.guard_of(source, bundle.archive, unsealed=bool(reserved))
        if guard is not None:
            bundle.records.serve_from(guard)
        elif reserved and not reading.assume_complete:
            bundle.records.refuse(reserved)
    table = bundle.storages("data/")
    tree, _ = unpickle(pickle, reading.context, table)
    contents = Contents(tree, "zip", source=source, guard=guard)
    if reserved and guard is None and isinstance(bundle, ZipBundle):
        records = set(reserved)
        for key, storage in table.by_key.items():
            if not storage._is_empty and bundle.index(f"{bundle.root}data/{key}") in records:
                contents.reserved.add(storage)
    return contents


def _reserved_records(bundle: ZipBundle) -> list[int]:
    """A skeleton has a CRC for its pickle. A file saved with torch's CRCs turned off has none."""
    entries = bundle.archive.directory
    if entries.has_every_crc or not entries.crcs[bundle.index(bundle.root + PICKLE)]:
        return []
    lacking: list[int] = np.flatnonzero((entries.crcs == 0) & (entries.sizes > 0)).tolist()
    return [] if _match_zero(bundle, lacking) else lacking


def _match_zero(bundle: ZipBundle, records: list[int]) -> bool:
    """Whether 0 is the true CRC of these, as of one in 2^32. Large ones are not read to tell."""
    archive = bundle.archive
    if archive.directory.sizes[records].sum() > PIECE:
        return False
    return not any(crc32(archive.head(index, archive.directory.size(index))) for index in records)
