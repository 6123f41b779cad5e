"""Stores, which say where the bytes of storages are.

One store may serve a whole file, which keeps 200,000 storages cheap. A store neither checks nor
schedules: it gives its checksums to `Check`, and its `hints` to `transfer`. Only a compressed
record is checked by its store, as it is unpacked to a temporary file. A new store supplies
`read_into`, and `checksum` if it has any.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._dtypes import Array, Bytes
from .._errors import Error
from .._io.forks import new_token
from .._io.threads import PIECE, SPAN, local_threads, ranges
from .._io.width import max_requests
from .._limits import DEFAULT_LIMITS, KiB
from .view import View

if TYPE_CHECKING:
    from .._io.source import Maps, Source
    from .check import Check
    from .storage import Storage

Placed = tuple[Bytes, int]
"""A buffer, and the offset in it at which a storage's bytes begin."""

SMALL = 128 * KiB  # up to this size, a local storage is cheaper to move in a batch than by itself


class ReadHints(NamedTuple):
    """How a store's bytes are best read."""

    parallel: bool = False  # several threads are faster than one
    remote: bool = False  # each read is a request
    sequential: bool = False  # the bytes are best taken in order
    uncut: bool = False  # a read into memory is best left whole, however long
    may_lack_data: bool = False  # some bytes may be unfilled, or be filled again
    piece: int = PIECE  # the best size for one read
    span: int = SPAN  # the best size for one job
    gap: int = 1 * KiB  # unwanted bytes that cost less to read than a second call does

    @property
    def threads(self) -> int:
        if not self.parallel:
            return 1
        return max_requests() if self.remote else local_threads()

    @property
    def small(self) -> int:
        """The size up to which a storage is best read with its neighbours."""
        return self.span if self.remote else SMALL

    def spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        """A range of one storage, cut into jobs."""
        if self.sequential or stop - start <= self.span:
            return [(start, stop)]
        return list(ranges(start, stop, self.span))

    def joined(self, other: ReadHints) -> ReadHints:
        """The hints for bytes that come from both."""
        if other is self:
            return self
        return ReadHints(
            self.parallel and other.parallel,
            self.remote or other.remote,
            self.sequential or other.sequential,
            self.uncut or other.uncut,
            self.may_lack_data or other.may_lack_data,
            max(self.piece, other.piece),
            min(self.span, other.span),
            min(self.gap, other.gap),
        )


class Store:
    """Supplies the little-endian bytes of storages. Every method is safe on several threads."""

    source: Source | None = None  # the file that the bytes come straight from
    file: str | None = None  # for messages
    limits = DEFAULT_LIMITS
    hints = ReadHints()
    verify = True  # whether the caller wants its checksums compared

    # The bytes, unchecked.

    def require(self, storage: Storage, view: View | None) -> None:
        """Raise unless a view, or with None the whole, can be read. It comes before every read."""

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        """Fill `out` from `start` on. Any other storage is to be read through `check`."""
        raise NotImplementedError

    def read_rows(self, storage: Storage, start: int, step: int, rows: Array, check: Check) -> None:
        """Fill each row of a matrix of bytes: the first from `start`, and each `step` further."""
        for number, row in enumerate(rows):
            check.read(storage, start + number * step, row.data)

    def read_many(self, storages: Sequence[Storage], check: Check) -> list[Placed]:
        """Small storages, whole, in new memory."""
        placed: list[Placed] = []
        for storage in storages:
            buffer = np.empty(storage.nbytes, np.uint8)
            try:
                self.read_into(storage, 0, buffer.data, check)
            except Error as error:
                raise storage._blame(error) from None
            placed.append((buffer, 0))
        return placed

    def map(self, storage: Storage, own: Maps | None = None) -> Bytes | None:
        """The bytes without reading them, if they are in memory or mapping was asked for."""
        return None

    # What is known of them.

    def checksum(self, storage: Storage) -> int | None:
        """The CRC-32 that was recorded for the bytes, if there is one."""
        return None

    def has_data(self, storage: Storage, view: View | None) -> bool:
        """Whether a view, or with None the whole, is filled."""
        return True

    def identity(self, storage: Storage) -> Hashable:
        """Equal for storages that stand for the same bytes."""
        return id(self), storage._slot

    def locate(self, storage: Storage) -> int | None:
        """Where the bytes begin in their file, if they lie plainly in one."""
        return None

    def extents(self, storages: Sequence[Storage]) -> tuple[Array, Array] | None:
        """The stretch of `source` that each storage takes, as starts and ends. Nothing is read."""
        return None

    def place(self, storage: Storage) -> str | None:
        """What messages call the storage."""
        return None

    def portable(self, storage: Storage) -> tuple[Store, Any]:
        """A store and slot for the same bytes that are light enough to pickle."""
        return self, storage._slot

    # What `Check` remembers from one read to the next.

    @cached_property
    def checked(self) -> dict[Any, Hashable]:
        """By slot, the stamp that the source had when the bytes matched their checksum."""
        return {}

    @cached_property
    def token(self) -> Hashable:
        """The same in every process that is sent this store's storages."""
        return new_token()


class DerivedStore(Store):
    """One storage that is made of others. It needs no check of its own, since they have theirs."""

    original: Storage | None = None  # a storage of about its size, from which it can `translate`

    def sources(self) -> list[Storage]:
        """The storages at the bottom of all that it is made of."""
        raise NotImplementedError

    def translation(self) -> Hashable:
        """Equal for stores that can `translate` together."""
        return type(self).__name__

    def translate(self, stores: Sequence[Any], originals: Sequence[Bytes]) -> list[Bytes]:
        """All the bytes of each of a batch of such stores, given all those of its `original`."""
        raise NotImplementedError

    def read_view(self, view: View, out: Array, check: Check) -> bool:
        """Fill `out` from a view in storage order, if there is a better way than byte ranges."""
        return False

    def recipe(self) -> Hashable:
        """Equal for stores that are sure to make the same bytes of files that are still open."""
        return None


class Fillable(Store):
    """A store whose storages can be written to, as only a skeleton's can."""

    def missing(self, storage: Storage, view: View) -> list[tuple[Any, ...]]:
        """Indices into `view` that cover what has no data."""
        raise NotImplementedError

    def assign(self, storage: Storage, view: View, index: Any, value: Any) -> None:
        raise NotImplementedError
