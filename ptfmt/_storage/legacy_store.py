"""Storages as both formats before the zip hold them: a count of elements, then the elements.

In those days a storage could be a view of part of another. Such a view is a `Storage` of its
own here, and shares its root's memory when both are loaded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dtypes import UINT8, Array, Bytes
from .._errors import CorruptError
from .._io.source import Source
from .._limits import Limits
from .._text import quote
from .file_stores import SourceStore, part_of, sizes_of
from .storage import Storage

COUNT_BYTES = 8


class CountedStore(SourceStore):
    """A slot is a key. A count is checked when it is first needed, so opening visits none."""

    def __init__(self, source: Source, limits: Limits, *, mmap: bool) -> None:
        super().__init__(source, limits, mmap=mmap)
        self.starts: dict[str, int] = {}  # of each root's elements, just after its count
        self._counted: set[str] = set()

    def view(self, root: Storage, offset: Any, count: Any) -> Storage:
        """The storage that is `count` elements of `root`, from `offset` on."""
        counts = type(offset) is int and type(count) is int and offset >= 0 and count >= 0
        if not counts or offset + count > _count_of(root):
            raise CorruptError(
                f"a view of {quote(count)} elements at {quote(offset)} does not lie inside its "
                f"storage of {_count_of(root):,}"
            )
        itemsize = (root.dtype or UINT8).itemsize
        start, nbytes = offset * itemsize, count * itemsize
        if nbytes == root.nbytes:
            return root
        if root._is_empty:
            return Storage._without_data(nbytes, root.dtype, root.device)
        return part_of(root, start, nbytes)

    def position(self, storage: Storage) -> int:
        key = storage._slot
        if key not in self._counted:
            if key not in self.starts:
                raise CorruptError("the pickle needs a storage's values before they are found")
            found = read_count(self.source, self.starts[key] - COUNT_BYTES)
            if found != _count_of(storage):
                cause = f"it should have {_count_of(storage):,} elements, but says {found:,}"
                raise storage._blame(CorruptError(f"{cause}: the file is damaged"))
            self._counted.add(key)
        return self.starts[key]

    def place(self, storage: Storage) -> str:
        return f"storage {quote(storage._slot)}"

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array]:
        starts = self._starts_of(storages)
        return starts - COUNT_BYTES, starts + sizes_of(storages)

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        offsets: Array = self._starts_of(storages) - base
        counts = block[offsets[:, None] + np.arange(-COUNT_BYTES, 0)].view("<i8").ravel()
        return offsets if counts.tolist() == list(map(_count_of, storages)) else None

    def _starts_of(self, roots: Sequence[Storage]) -> Array:
        return np.array([self.starts[root._slot] for root in roots], np.int64)


def _count_of(storage: Storage) -> int:
    return storage.nbytes // (storage.dtype or UINT8).itemsize


def read_count(source: Source, position: int) -> int:
    return int.from_bytes(source.read(position, COUNT_BYTES), "little", signed=True)
