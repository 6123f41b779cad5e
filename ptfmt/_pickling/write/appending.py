"""Pickling a dict one entry at a time, keeping none of its values alive."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..._dtypes import Array, DType
from ..._storage.storage import FileStorageMap, Storage
from .. import opcodes as op
from .emitter import Emitter
from .keys import StorageKeys
from .memo import Memo

_Earlier = FileStorageMap[tuple[int, DType | None]]


class NewStorages(NamedTuple):
    keys: range
    sizes: list[int]
    payloads: list[Array | Storage]


class GrowingDict:
    """Each entry gets an emitter of its own, which carries on the memo and the storage keys.

    So an array that is assigned twice is written twice: it may be a buffer that was used again.
    Only storages in a file stay shared from one entry to the next.
    """

    def __init__(self, allow_globals: Collection[str]) -> None:
        self._allowed = allow_globals
        self._memo = Memo()
        self._out = bytearray(op.HEADER + op.EMPTY_DICT + self._memo.put())
        self._sizes: list[int] = []
        self._earlier: _Earlier = FileStorageMap()

    def add(self, name: str, value: Any, replacements: Mapping[int, Any]) -> NewStorages:
        """Add an entry. If it is refused, the pickle is left as it was."""
        first = len(self._sizes)
        keys = _ContinuedKeys(self._sizes, self._earlier)
        memo_count = self._memo.count
        emitter = Emitter(keys, self._allowed, self._memo, replacements)
        try:
            emitter.write(value)
            self._out += op.text(name) + emitter.out + op.SETITEM
        except BaseException:
            del self._sizes[first:]
            self._memo.truncate(memo_count)
            raise
        finally:
            self._memo.forget_objects()
        keys.remember()
        return NewStorages(range(first, len(self._sizes)), self._sizes[first:], keys.payloads)

    def finish(self) -> bytes:
        return bytes(self._out + op.STOP)


class _ContinuedKeys(StorageKeys):
    def __init__(self, sizes: list[int], earlier: _Earlier) -> None:
        super().__init__(allow_reserved=False)
        self.sizes = sizes
        self._earlier = earlier
        self._used: list[tuple[Storage, int]] = []

    def remember(self) -> None:
        for storage, key in self._used:
            self._earlier.set(storage, (key, self._classes.get(key)))

    def _key_for_storage(self, storage: Storage, dtype: DType | None) -> int:
        known = self._earlier.get(storage)
        if known is not None:
            self._by_identity[storage._identity] = known[0]
            if known[1] is not None:
                self._classes[known[0]] = known[1]
        key = super()._key_for_storage(storage, dtype)
        self._used.append((storage, key))
        return key
