"""Storages as both formats before the zip hold them: a count of elements, then the elements.

In those days a storage could be a view of part of another. Such a view is a `Storage` of its
own here, and shares its root's memory when both are loaded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import UINT8, Array, Bytes
from .._errors import CorruptError
from .._io.source import Source
from .._io.threads import Meter
from .._limits import Limits
from .._text import quote
from .file_stores import SourceStore
from .storage import Placed, Storage

COUNT_BYTES = 8


class _Part(NamedTuple):
    """The slot of a view. A root's slot is its key."""

    root: Storage
    start: int
    nbytes: int


class CountedStore(SourceStore):
    """A count is checked when its storage is first used, so opening need not visit each."""

    def __init__(self, source: Source, limits: Limits, *, mmap: bool) -> None:
        super().__init__(source, limits, mmap=mmap)
        self.starts: dict[str, int] = {}  # of each root's elements, just after its count
        self._checked: set[str] = set()

    def view(self, root: Storage, offset: Any, count: Any) -> Storage:
        """The storage that is `count` elements of `root`, from `offset` on."""
        counts = type(offset) is int and type(count) is int and offset >= 0 and count >= 0
        if not counts or offset + count > count_of(root):
            raise CorruptError(
                f"a view of {quote(count)} elements at {quote(offset)} does not lie inside its "
                f"storage of {count_of(root):,}"
            )
        itemsize = (root.dtype or UINT8).itemsize
        start, nbytes = offset * itemsize, count * itemsize
        if nbytes == root.nbytes:
            return root
        if root._is_empty:
            return Storage._without_data(nbytes, root.dtype, root.device)
        whole = root._slot if type(root._slot) is _Part else _Part(root, 0, root.nbytes)
        part = _Part(whole.root, whole.start + start, nbytes)
        return Storage(self, part, nbytes, root.dtype, root.device)

    def position(self, storage: Storage) -> int:
        key = storage._slot
        if type(key) is _Part:
            return self.position(key.root) + key.start
        if key not in self._checked:
            if key not in self.starts:
                raise CorruptError("the pickle needs a storage's values before they are found")
            found = read_count(self.source, self.starts[key] - COUNT_BYTES)
            if found != count_of(storage):
                cause = f"it should have {count_of(storage):,} elements, but says {found:,}"
                raise self.error_at(storage, CorruptError(f"{cause}: the file is damaged"))
            self._checked.add(key)
        return self.starts[key]

    def place(self, storage: Storage) -> str:
        return f"storage {quote(_root(storage)._slot)}"

    def read_many(self, storages: Sequence[Storage], meter: Meter) -> list[Placed]:
        roots = list(dict.fromkeys(map(_root, storages)))
        placed = dict(zip(roots, super().read_many(roots, meter), strict=True))
        for storage in storages:
            if type(storage._slot) is _Part:
                buffer, start = placed[storage._slot.root]
                placed[storage] = buffer, start + storage._slot.start
        return [placed[storage] for storage in storages]

    def extents(self, storages: Sequence[Storage], sizes: Array) -> tuple[Array, Array]:
        starts = self._starts_of(storages)
        return starts - COUNT_BYTES, starts + sizes

    def find_in_block(self, storages: Sequence[Storage], block: Bytes, base: int) -> Array | None:
        offsets: Array = self._starts_of(storages) - base
        counts = block[offsets[:, None] + np.arange(-COUNT_BYTES, 0)].view("<i8").ravel()
        return offsets if counts.tolist() == list(map(count_of, storages)) else None

    def _starts_of(self, roots: Sequence[Storage]) -> Array:
        return np.array([self.starts[root._slot] for root in roots], np.int64)


def _root(storage: Storage) -> Storage:
    return storage._slot.root if type(storage._slot) is _Part else storage


def count_of(storage: Storage) -> int:
    return storage.nbytes // (storage.dtype or UINT8).itemsize


def read_count(source: Source, position: int) -> int:
    return int.from_bytes(source.read(position, COUNT_BYTES), "little", signed=True)
