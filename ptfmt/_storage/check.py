"""The one place where bytes are compared with their checksums.

Every read of a storage runs under a `Check`, which sees all that the read causes, down to the
storages that a computed one is made of. It keeps the CRC of what went by, and `finish` reads what
was passed over, and compares. No value reaches a caller before that.

A whole read is compared every time. A partial one is not, once its storage has matched, until the
file's size or modification time moves. After that only a CRC can vouch for the bytes, so a storage
that has one is checked anew, even with `verify=False`, and any other is refused.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import Advice, CorruptError, Error
from .._io.crc import crc32, crc_function, join_crcs
from .._io.forks import process_id
from .._io.source import changed_error
from .._io.threads import SPAN, Meter, Progress, has_job, ranges, run_jobs
from .ahead import expecting, stored_as
from .store import SMALL, DerivedStore, Placed, Store

if TYPE_CHECKING:
    from .storage import Storage

_SPANS_AT_ONCE = 8
_MAX_SHORT_RUNS = 64  # scattered short reads are cheaper to repeat than to keep account of

Run = tuple[int, int, int]
"""The start, the stop and the CRC of a stretch of bytes."""

PieceWatcher = Callable[[int, memoryview], None]
"""Is given each piece that a check reads, after its offset, on any thread."""

_turns: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Check:
    """The account of one read. Threads may share it.

    `root` is a storage that is being read once from end to end, if there is one. If the check
    `reports`, it calls the `progress` that a file was opened with while it reads on its own.
    """

    __slots__ = ("_crcs", "_matched", "_reports", "_touched", "kept", "root")

    def __init__(self, root: Storage | None = None, *, reports: bool = False) -> None:
        self.root = root
        self.kept: dict[Hashable, Any] = {}  # what stores keep until the read ends
        self._reports = reports
        self._touched: dict[Storage, None] = {}
        self._crcs: dict[Storage, PartialCrc] = {}
        self._matched: set[Storage] = set()

    def read(self, storage: Storage, start: int, out: memoryview) -> None:
        """Fill `out` from byte `start` on. A long read is shared among threads."""
        hints, size = storage._store.hints, len(out)
        planned = expecting(storage, start, start + size) if hints.remote else None
        if planned is not None:
            with planned:
                for at, end in ranges(0, size, hints.span):
                    self._read_piece(storage, start + at, out[at:end])
            return
        if size <= SMALL or hints.uncut or (hints.remote and size <= SPAN and has_job()):
            self._read_piece(storage, start, out)
            return

        def read_span(low: int, high: int) -> None:
            # Nothing but the CRC needs these in the cache, and threads meet at each piece's end.
            for at, end in ranges(low, high, 2 * hints.piece):
                self._read_piece(storage, at, out[at - start : end - start])

        _in_spans(storage, [(start, start + size)], read_span)

    def pieces(
        self,
        storage: Storage,
        start: int,
        stop: int,
        buffer_for: Callable[[int, int], memoryview | None] | None = None,
    ) -> Iterator[memoryview]:
        """The bytes from `start` to `stop`, in pieces that last until the next.

        `buffer_for` may give the memory for the piece with a start and a size.
        """
        hints = storage._store.hints
        step, read = hints.piece, self._read_piece
        if hints.remote and stored_as(storage):
            step = hints.span
        elif hints.remote:  # No plan fetches for it, so each piece is several requests at once.
            step, read = _SPANS_AT_ONCE * hints.span, self.read
        buffer = np.empty(min(step, stop - start), np.uint8).data
        for low, high in ranges(start, stop, step):
            piece = (buffer_for and buffer_for(low, high - low)) or buffer[: high - low]
            read(storage, low, piece)
            yield piece

    def note(self, storage: Storage, start: int, data: bytes | memoryview) -> None:
        """Take into a storage's CRC some bytes that were read from it."""
        self._touched[storage] = None
        crc = self._crcs.get(storage)
        if crc is None:
            if not self._is_due(storage):
                return
            if len(data) == storage.nbytes:
                _compare_storage(storage, crc32(data))
                self._matched.add(storage)
                return
            crc = self._crc_of(storage)
        if len(data) >= SMALL or len(crc) < _MAX_SHORT_RUNS or crc.continues(start):
            crc.add(start, data)

    def include(self, storage: Storage) -> None:
        """Check at the end a storage whose bytes are used without passing here, as from a map."""
        for source in sources_of(storage):
            self._touched[source] = None

    def sweep(self, storage: Storage, watch: PieceWatcher) -> bool:
        """Check a storage now, if that is due, so that `watch` can take what it wants on the way.

        Gives whether `watch` has seen all the bytes.
        """
        source = storage._store.source
        if source is None or self.root is not None or not self._is_due(storage):
            return False
        self._touched[storage] = None
        progress = source.outermost.progress if self._reports else None
        return Check()._complete(storage, progress, watch)  # Other threads may be adding to ours.

    def finish(self) -> None:
        """Raise unless every storage that was read is sound."""
        try:
            for storage in list(self._touched):
                self._settle(storage)
        except Error as error:
            raise error if self.root is None else self.root._blame(error) from None
        finally:
            self.kept.clear()

    def _read_piece(self, storage: Storage, start: int, out: memoryview) -> None:
        store = storage._store
        try:
            store.read_into(storage, start, out, self)
        except Error as error:
            raise storage._blame(_explained(store, error)) from None
        if store.source is not None:
            self.note(storage, start, out)

    def _is_due(self, storage: Storage) -> bool:
        store = storage._store
        if not store.verify or storage in self._matched or store.checksum(storage) is None:
            return False
        return self.root is not None or storage._slot not in store.checked

    def _crc_of(self, storage: Storage) -> PartialCrc:
        crc = self._crcs.get(storage)
        return self._crcs.setdefault(storage, PartialCrc()) if crc is None else crc

    def _settle(self, storage: Storage) -> None:
        store = storage._store
        source = store.source
        if source is None:
            return
        stamp = source.stamp()
        if stamp is not None:
            _confirm(storage, stamp)
        if storage in self._matched:
            store.checked.setdefault(storage._slot, None)
        elif self._is_due(storage):
            self._complete(storage, source.outermost.progress if self._reports else None)
        elif source.record is not None and store.checksum(storage) is None:
            check_whole(source.record, reports=self._reports)

    def _complete(
        self, storage: Storage, progress: Progress | None, watch: PieceWatcher | None = None
    ) -> bool:
        """False if another thread has checked it meanwhile."""
        store, crc = storage._store, self._crc_of(storage)
        gaps = crc.gaps(storage.nbytes)
        # Of threads that each slice one storage, the first checks it and the others wait.
        key = process_id(), id(store.checked), storage._slot
        with _turns.setdefault(key, threading.RLock()):
            if gaps and storage._slot in store.checked:
                return False
            meter = Meter(progress if gaps else None, storage.nbytes)
            meter.advance(storage.nbytes - sum(stop - start for start, stop in gaps))
            _compare_storage(storage, self._read_gaps(storage, crc, gaps, meter, watch))
            store.checked.setdefault(storage._slot, None)
        return True

    def _read_gaps(
        self,
        storage: Storage,
        crc: PartialCrc,
        gaps: list[tuple[int, int]],
        meter: Meter,
        watch: PieceWatcher | None = None,
    ) -> int:
        """The CRC of the whole storage."""
        store = storage._store

        def read_span(start: int, stop: int) -> None:
            buffer = np.empty(min(store.hints.piece, stop - start), np.uint8).data
            for low, high in ranges(start, stop, len(buffer)):
                store.read_into(storage, low, buffer[: high - low], self)
                crc.add(low, buffer[: high - low])
                if watch is not None:
                    watch(low, buffer[: high - low])
                meter.advance(high - low)

        try:
            _in_spans(storage, gaps, read_span)
        except Error as error:
            raise storage._blame(_explained(store, error)) from None
        meter.report()
        return crc.value()


def check_whole(storage: Storage, *, reports: bool = False) -> None:
    """Check all that a storage is made of, unless that was done before."""
    check = Check(reports=reports)
    check.include(storage)
    check.finish()


def read_checked(store: Store, storages: Sequence[Storage]) -> list[Placed]:
    """Small storages of one store, whole. A `Check` for each would cost more than the reads."""
    try:
        placed = store.read_many(storages, Check())
    except Error as error:
        raise _explained(store, error) from None
    source = store.source
    if source is None:
        return placed
    if store.verify:
        crc32, block, data = crc_function(), None, memoryview(b"")
        for storage, (buffer, start) in zip(storages, placed, strict=True):
            recorded = store.checksum(storage)
            if recorded is not None:
                if buffer is not block:
                    block, data = buffer, buffer.data
                computed = crc32(data[start : start + storage.nbytes])
                if computed != recorded:
                    _compare_storage(storage, computed)
    if source.stamp() is not None:
        for storage in storages:
            check_whole(storage)
    elif source.record is not None and None in map(store.checksum, storages):
        check_whole(source.record)
    return placed


def checked_pieces(pieces: Iterable[bytes], recorded: int | None) -> Iterator[bytes]:
    """The bytes of a record that is no storage. They are sound only if the iterator ends."""
    crc = 0
    for piece in pieces:
        if recorded is not None:
            crc = crc32(piece, crc)
        yield piece
    compare(crc, recorded)


FETCH_OR_TRUST = Advice.naming(
    "fetch it again, or pass {} to take the bytes as they are", ("verify=False", "--no-verify")
)


def compare(computed: int, recorded: int | None) -> None:
    if recorded is not None and computed != recorded:
        raise CorruptError(
            f"the bytes have CRC-32 {computed:08x}, but {recorded:08x} was recorded: "
            "the file is damaged",
            advice=FETCH_OR_TRUST,
        )


def sources_of(storage: Storage) -> list[Storage]:
    """The storages at the bottom of all that `storage` is made of, or else itself."""
    store = storage._store
    return store.sources() if isinstance(store, DerivedStore) else [storage]


def _compare_storage(storage: Storage, computed: int) -> None:
    store = storage._store
    try:
        compare(computed, store.checksum(storage))
    except CorruptError as error:
        store.checked.pop(storage._slot, None)
        raise storage._blame(_explained(store, error)) from None


def _confirm(storage: Storage, stamp: Hashable) -> None:
    """Raise unless a file that has changed still has the bytes of a storage."""
    store = storage._store
    if not storage.nbytes or store.checked.get(storage._slot) == stamp:
        return
    if store.checksum(storage) is None:
        raise storage._blame(changed_error(store.file))
    crc = Check(storage)._read_gaps(storage, PartialCrc(), [(0, storage.nbytes)], Meter())
    _compare_storage(storage, crc)
    store.checked[storage._slot] = stamp


def _explained(store: Store, error: Error) -> Error:
    """A file that was written to under its reader is not damaged, whatever it looks like."""
    if isinstance(error, CorruptError) and store.source and store.source.stamp() is not None:
        changed = changed_error(store.file).at(place=error.place)
        changed._storages = error._storages
        return changed
    return error


def _in_spans(
    storage: Storage, stretches: list[tuple[int, int]], work: Callable[[int, int], None]
) -> None:
    hints = storage._store.hints
    jobs = [partial(work, *span) for stretch in stretches for span in hints.spans(*stretch)]
    is_long = sum(stop - start for start, stop in stretches) > hints.span
    if is_long and hints.remote:
        storage._store.locate(storage)  # Or each job would ask for its header.
    run_jobs(jobs, hints.threads if is_long and not hints.sequential else 1)


class PartialCrc:
    """The CRC of a run of bytes that is seen in pieces, in any order and on any threads."""

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, int]] = {}  # stop -> (start, CRC)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._runs)

    def continues(self, start: int) -> bool:
        """Whether a piece at `start` would lengthen a stretch, and not begin one."""
        return start in self._runs

    def add(self, start: int, data: bytes | memoryview) -> None:
        if not data:
            return
        with self._lock:
            first, crc = self._runs.pop(start, (start, 0))
        run, stop = (first, crc32(data, crc)), start + len(data)
        with self._lock:
            self._runs[stop] = min(run, self._runs.get(stop, run))

    def gaps(self, size: int) -> list[tuple[int, int]]:
        """The ranges that must yet be added. Of stretches that overlap, only the first is kept."""
        gaps, kept, position = [], {}, 0
        for start, stop, crc in self.runs():
            if start < position:
                continue
            if start > position:
                gaps.append((position, start))
            kept[stop] = start, crc
            position = stop
        if position < size:
            gaps.append((position, size))
        self._runs = kept
        return gaps

    def fill_gaps(self, runs: list[Run], size: int) -> None:
        """Take those of other readers' stretches that overlap none that were seen or taken.

        Two who read the same bytes may have cut them differently.
        """
        ordered = sorted(runs)
        for position, end in self.gaps(size):
            for start, stop, crc in ordered:
                if position <= start and stop <= end:
                    self._runs[stop], position = (start, crc), stop

    def value(self) -> int:
        """The CRC of the whole, once there are no gaps."""
        return join_crcs((crc, stop - start) for start, stop, crc in self.runs())

    def runs(self) -> list[Run]:
        """By start, and of two with one start, the longer first."""
        runs = ((start, stop, crc) for stop, (start, crc) in self._runs.items())
        return sorted(runs, key=lambda run: (run[0], -run[1]))
