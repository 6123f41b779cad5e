"""One check for many partial reads, which may be those of several processes.

By itself, each read of part of a storage would go on to read the rest, for the CRC. Here that waits
until all the parts are in. A process then joins the CRCs of its own parts with those that the
others report for the rest. What nobody has read is read by one of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .._io.threads import Progress
from .check import Check, PieceWatcher, Run, sources_of
from .storage import Storage
from .store import DerivedStore
from .view import View

Share = dict[Hashable, list[Run]]
"""What one process has seen of each storage that it has yet to check."""


class JointCheck(Check):
    """Every process must finish its own, and raise if any of them does."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self._is_alone = processes == 1
        self._shares: Sequence[Share] = ()
        self._rank = 0

    def deferred(self, storage: Storage) -> Storage:
        """The same bytes, which whoever reads them leaves for this check to vouch for."""
        return Storage(_DeferredStore(storage, self), 0, storage.nbytes, storage.dtype)

    def sweep(self, storage: Storage, watch: PieceWatcher) -> bool:
        """Of several processes that each want some columns, only one need read all the rest."""
        return self._is_alone and super().sweep(storage, watch)

    def share(self) -> Share:
        share: Share = {}
        for storage in filter(self._is_due, self._touched):
            if (key := _key_of(storage)) is not None:
                share.setdefault(key, []).extend(self._crc_of(storage).runs())
        return share

    def finish_among(self, shares: Sequence[Share], rank: int) -> None:
        """`finish`, given the shares of all the processes, of which this one is number `rank`."""
        self._shares, self._rank = shares, rank
        self.finish()

    def _complete(
        self, storage: Storage, progress: Progress | None, watch: PieceWatcher | None = None
    ) -> bool:
        key, crc = _key_of(storage), self._crc_of(storage)
        readers = [rank for rank, share in enumerate(self._shares) if key in share]
        if readers:
            others = (self._shares[rank][key] for rank in readers if rank != self._rank)
            crc.fill_gaps([run for runs in others for run in runs], storage.nbytes)
            # The checksum is a random number that all agree on, so it spreads the work.
            checker = readers[(storage._checksum or 0) % len(readers)]
            if crc.gaps(storage.nbytes) and checker != self._rank:
                return False
        return super()._complete(storage, progress, watch)


def _key_of(storage: Storage) -> Hashable:
    """What every process calls a storage, or None if it has no place to be known by."""
    offset = storage.file_offset
    if offset is None:
        return None
    return storage._store.file, offset, storage.nbytes, storage._checksum


class _DeferredStore(DerivedStore):
    def __init__(self, inner: Storage, check: Check) -> None:
        self._inner = inner
        self._check = check
        self.file, self.limits, self.hints = inner._store.file, inner._limits, inner._hints

    def require(self, storage: Storage, view: View | None) -> None:
        self._inner._store.require(self._inner, view)

    def read_into(self, storage: Storage, start: int, out: memoryview, check: Check) -> None:
        self._check.read(self._inner, start, out)

    def sources(self) -> list[Storage]:
        return sources_of(self._inner)
