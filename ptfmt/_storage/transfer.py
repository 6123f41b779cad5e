"""The one scheduler of bulk reads, for loading, verifying, saving, converting and measuring.

`transfer` cuts a list of storages into jobs. Small ones that follow each other are one job, in
which neighbours in a file are one read. A large one is a job for each span, and the last of those
to end finishes its check. The stores' hints decide how many jobs run at once. What becomes of the
bytes is the business of a `Receiver`.

From a remote file, the jobs run in order while a `FetchPlan` keeps ahead, in bounded memory.
They run wide instead if each can fetch straight into its place, as in loading, or if a storage is
assembled from parts of others, and so cannot say beforehand what it will read.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from .._dtypes import Bytes
from .._errors import Error, LimitError
from .._io.maps import huge_pages
from .._io.source import Maps
from .._io.tasks import wait_for
from .._io.threads import (
    PIECE,
    SPAN,
    Job,
    Meter,
    Progress,
    has_job,
    local_threads,
    ranges,
    run_jobs,
)
from .._io.width import GAP, REQUEST, max_requests
from .._limits import KiB, Limits, MiB
from .ahead import plan_for, stored_as, with_header
from .check import Check, PartialCrc, read_checked, sources_of
from .file_stores import PartStore, alignment_of
from .memory import new_array
from .storage import ArrayStore, Storage
from .store import SMALL, DerivedStore, Placed, Store

_ITEM_BYTES = 128  # the least that an item counts for, so that a batch of empty ones has an end
_MIN_OVERLAPPED = 8 * KiB  # an average item below this spends all its time in Python
_MIN_SORTED = 8  # storages; fewer are read as fast in any order
_STORE = attrgetter("_store")

_Step = tuple[Sequence[Storage | None], list[Job]]  # a large item or a batch, and its jobs


class Receiver:
    """Is given the bytes of a transfer's items, which it knows by their index.

    Unless it is `in_order`, its methods are called on several threads, and in any order.
    """

    in_order = False
    writes = False  # whether `take_batch` returns a job that waits for a disk
    wants_crcs = False
    keeps_all = False  # whether all the bytes stay in the memory that they are read into
    batch_bytes = PIECE

    def take_batch(self, first: int, placed: list[Placed | None]) -> Job | None:
        """Small items from `first` on, whole and checked. What needs no Python can be returned."""
        return None

    def memory_for(self, index: int) -> memoryview | None:
        """Memory to read a large item into, if it is not to come in pieces."""
        return None

    def buffer_for(self, index: int, start: int, size: int) -> memoryview | None:
        """Memory to read the next piece into, if that spares `take_piece` a copy."""
        return None

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        """Part of a large item, yet to be checked. It lasts only until this returns."""

    def end(self, index: int, crc: int | None) -> None:
        """A large item has all been given, and has proved sound."""

    def accepts_fault(self, index: int, error: Error) -> bool:
        """An item cannot be read. Whether to go on with the others, or else raise."""
        return False


class PieceReceiver(Receiver):
    """Takes a small storage as one piece."""

    def __init__(self, storages: list[Storage]) -> None:
        self.storages = storages

    def take_batch(self, first: int, placed: list[Any]) -> None:
        for index, (block, start) in enumerate(placed, first):
            if nbytes := self.storages[index].nbytes:
                self.take_piece(index, 0, block.data[start : start + nbytes])


def transfer(
    items: Sequence[Storage | None],
    receiver: Receiver,
    meter: Meter,
    sizes: Sequence[int] | None = None,
) -> None:
    """Read storages whole and checked, and give them to `receiver`.

    None holds the place of a small item that the receiver has already, and `sizes` then says how
    many bytes each item counts for.
    """
    if sizes is None:
        sizes = [0 if item is None else item.nbytes for item in items]
    _Transfer(items, sizes, receiver, meter).run()
    meter.report()


class _Transfer:
    def __init__(
        self,
        items: Sequence[Storage | None],
        sizes: Sequence[int],
        receiver: Receiver,
        meter: Meter,
    ) -> None:
        self._items = items
        self._sizes = sizes
        self._receiver = receiver
        self._meter = meter
        self._order = _Order()
        self._turn: AbstractContextManager[Any] = nullcontext()

    def run(self) -> None:
        sizes, receiver = self._sizes, self._receiver
        stores = set(map(_STORE, filter(None, self._items)))
        is_parallel, request_bytes = True, 0
        for store in stores:
            is_parallel &= store.hints.parallel
            if store.hints.remote:
                request_bytes = max(request_bytes, store.hints.span)
        steps: list[_Step] = []
        batches: list[Job] = []
        bulk = 0
        for start, stop, is_large in self._groups(request_bytes or receiver.batch_bytes):
            if is_large:
                large = _LargeItem(self._items[start], start, receiver, self._meter, self._order)
                steps.append((self._items[start:stop], large.jobs()))
                bulk += sizes[start]
            else:
                batches.append(partial(self._batch, start, stop))
                steps.append((self._items[start:stop], batches[-1:]))
        jobs = _jobs_of(steps)
        if request_bytes:
            self._run_remote(steps, max_requests() if is_parallel else 1)
        elif len(jobs) < 2 or receiver.in_order or not is_parallel:
            run_jobs(jobs, 1)
        else:
            self._run_local(jobs, batches, bulk)

    def _run_remote(self, steps: list[_Step], width: int) -> None:
        planned: list[_Step] = []
        wide: list[_Step] = []
        for step in steps:
            (planned if self._is_planned(step[0]) else wide).append(step)
        if wide and self._receiver.in_order:
            run_jobs(self._order.keeping(_jobs_of(steps)), width)
            return
        with closing(plan_for((items for items, _ in planned), width)) as plan:
            for number, (_, jobs) in enumerate(planned):
                with plan.step(number):
                    run_jobs(jobs, 1)
        if self._receiver.keeps_all:  # An item's first job finds where the others must read.
            wide = [*((i, jobs[:1]) for i, jobs in wide), *((i, jobs[1:]) for i, jobs in wide)]
        run_jobs(_jobs_of(wide), width)

    def _is_planned(self, items: Sequence[Storage | None]) -> bool:
        remote = [item for item in items if item is not None and item._hints.remote]
        if self._receiver.keeps_all and not any(item._hints.sequential for item in remote):
            return False
        return all(map(stored_as, remote))

    def _run_local(self, jobs: list[Job], batches: list[Job], bulk: int) -> None:
        """A batch spends its time in Python, where threads only get in each other's way."""
        if not self._receiver.writes:  # So all of them together are one job.
            small = set(batches)
            spans = [job for job in jobs if job not in small]
            run_jobs([partial(run_jobs, batches), *spans], local_threads() if bulk > PIECE else 1)
            return
        # So one is prepared at a time, while those before it are being written.
        self._turn = threading.Lock()
        pays = sum(self._sizes) >= max(4 * PIECE, _MIN_OVERLAPPED * len(self._sizes))
        run_jobs(jobs, local_threads() if pays or bulk > PIECE else 1)

    def _groups(self, batch_bytes: int) -> Iterator[tuple[int, int, bool]]:
        """(start, stop, is_large): one large item, or a batch of small ones."""
        start, room = 0, batch_bytes
        for index, size in enumerate(self._sizes):
            if size > SMALL and (item := self._items[index]) and size > self._small(item):
                if start < index:
                    yield start, index, False
                yield index, index + 1, True
                start, room = index + 1, batch_bytes
                continue
            room -= size if size > _ITEM_BYTES else _ITEM_BYTES
            if room <= 0:
                yield start, index + 1, False
                start, room = index + 1, batch_bytes
        if start < len(self._sizes):
            yield start, len(self._sizes), False

    def _small(self, item: Storage) -> int:
        """The size up to which it is batched. A load keeps its memory, so it can ask for more."""
        return SPAN if self._receiver.keeps_all and item._hints.remote else item._hints.small

    def _batch(self, start: int, stop: int) -> None:
        with self._turn:
            placed = self._read_batch(start, stop)
            self._order.wait()
            rest = self._receiver.take_batch(start, placed)
        if rest is not None:
            rest()
        self._meter.advance(sum(self._sizes[start:stop]))

    def _read_batch(self, start: int, stop: int) -> list[Placed | None]:
        items = self._items[start:stop]
        try:
            found: dict[Any, Placed] = _read_small(dict.fromkeys(filter(None, items)))
            return list(map(found.get, items))
        except Error as error:
            at_fault = [item is not None and item._is_blamed(error) for item in items]
            if len(items) > 1 and not any(at_fault):
                raise
            if not self._receiver.accepts_fault(start + at_fault.index(max(at_fault)), error):
                raise
        if stop - start == 1:
            return [None]
        middle = (start + stop) // 2  # One at a time, each sound item would be a request.
        return self._read_batch(start, middle) + self._read_batch(middle, stop)


def _jobs_of(steps: list[_Step]) -> list[Job]:
    return [job for _, jobs in steps for job in jobs]


class _Order:
    """Lets jobs read at once, and yet give their bytes in order."""

    def __init__(self) -> None:
        self._ended: list[threading.Event] = []
        # By thread, the end of the job before its own.
        self._before: dict[int, threading.Event] = {}

    def keeping(self, jobs: list[Job]) -> list[Job]:
        self._ended = [threading.Event() for _ in range(len(jobs) + 1)]
        self._ended[0].set()
        return [partial(self._run, number, job) for number, job in enumerate(jobs)]

    def wait(self) -> None:
        if self._before:
            wait_for(self._before.get(threading.get_ident()))

    def _run(self, number: int, job: Job) -> None:
        self._before[threading.get_ident()] = self._ended[number]
        job()
        self.wait()
        self._ended[number + 1].set()


class _LargeItem:
    """The jobs for one large storage."""

    def __init__(
        self, storage: Any, index: int, receiver: Receiver, meter: Meter, order: _Order
    ) -> None:
        self._order = order
        self._storage: Storage = storage
        self._index = index
        self._receiver = receiver
        self._meter = meter
        self._check = Check(storage)
        self._crc = PartialCrc() if receiver.wants_crcs and storage._checksum is None else None
        self._memory: memoryview | None = None
        self._found: threading.Event | None = None  # set once a remote item's header was read
        self._left = 0
        self._has_failed = False
        self._lock = threading.Lock()

    def jobs(self) -> list[Job]:
        storage, hints = self._storage, self._storage._hints
        try:
            storage._require()
            self._memory = self._receiver.memory_for(self._index)
        except Error as error:
            if not self._receiver.accepts_fault(self._index, storage._blame(error)):
                raise
            return []
        is_uncut = hints.uncut and self._memory is not None
        spans = [(0, storage.nbytes)] if is_uncut else hints.spans(0, storage.nbytes)
        if self._receiver.keeps_all and len(spans) > 1 and stored_as(storage) is storage:
            head = REQUEST - GAP  # which leaves room in its request for any header
            spans = [(0, head), *ranges(head, storage.nbytes, SPAN)]
            self._found = threading.Event()
        self._left = len(spans)
        return [partial(self._run, *span) for span in spans]

    def _run(self, start: int, stop: int) -> None:
        if self._has_failed:
            self._meter.advance(stop - start)
            return
        try:
            with self._once_found(start, stop):
                self._read(start, stop)
            with self._lock:
                self._left -= 1
                is_last = not self._left
            if is_last:
                self._check.finish()
                crc = self._storage._checksum if self._crc is None else self._crc.value()
                self._receiver.end(self._index, crc)
        except Error as error:
            self._has_failed = True
            if not self._receiver.accepts_fault(self._index, error):
                raise

    @contextmanager
    def _once_found(self, start: int, stop: int) -> Iterator[None]:
        if self._found is None or start:
            wait_for(self._found)
            yield
            return
        try:
            with with_header(self._storage, stop):
                yield
        finally:
            self._found.set()

    def _read(self, start: int, stop: int) -> None:
        if self._memory is not None:
            self._check.read(self._storage, start, self._memory[start:stop])
            self._meter.advance(stop - start)
            return
        buffer_for = None if has_job() else partial(self._receiver.buffer_for, self._index)
        for piece in self._check.pieces(self._storage, start, stop, buffer_for):
            if self._crc is not None:
                self._crc.add(start, piece)
            self._order.wait()
            self._receiver.take_piece(self._index, start, piece)
            self._meter.advance(len(piece))
            start += len(piece)


def _read_small(storages: Iterable[Storage]) -> dict[Storage, Placed]:
    """Distinct storages. One that can be made from another has that one read with the rest."""
    groups = _by_store(storages)
    originals = {
        storage: (store, store.original)
        for store, group in groups.items()
        if isinstance(store, DerivedStore) and store.original and not store.hints.may_lack_data
        for storage in group
    }
    if originals:
        return _read_translated(groups.values(), originals)
    placed: dict[Storage, Placed] = {}
    for store, group in groups.items():
        if isinstance(store, DerivedStore):
            placed.update((storage, (storage._read(0, storage.nbytes), 0)) for storage in group)
            continue
        if store.hints.may_lack_data:
            for storage in group:
                storage._require()
        placed.update(zip(group, read_checked(store, group), strict=True))
    return placed


def _read_translated(
    groups: Iterable[list[Storage]], originals: dict[Storage, tuple[DerivedStore, Storage]]
) -> dict[Storage, Placed]:
    needed = (originals[s][1] if s in originals else s for group in groups for s in group)
    try:
        read = _read_small(dict.fromkeys(needed))
    except Error as error:
        for storage, (_, original) in originals.items():
            if original._is_blamed(error):
                storage._blame(error)
        raise
    alike: dict[Hashable, list[Storage]] = {}
    for storage, (store, _) in originals.items():
        alike.setdefault(store.translation(), []).append(storage)
    placed = dict(read)
    for group in alike.values():
        stores, sources = zip(*map(originals.__getitem__, group), strict=True)
        given = [_bytes_at(read[source], source) for source in sources]
        for storage, made in zip(group, stores[0].translate(stores, given), strict=True):
            placed[storage] = made, 0
    return placed


def _bytes_at(placed: Placed, storage: Storage) -> Bytes:
    buffer, start = placed
    return buffer[start : start + storage.nbytes]


def _by_store(storages: Iterable[Storage]) -> dict[Store, list[Storage]]:
    groups: dict[Store, list[Storage]] = {}
    for store, neighbours in groupby(storages, _STORE):
        groups.setdefault(store, []).extend(neighbours)
    return groups


def in_file_order(storages: Collection[Storage]) -> list[Storage]:
    """The order that reads fastest. Storages that have no bytes anywhere are left out."""
    if len(storages) < _MIN_SORTED:
        return [storage for storage in storages if not storage._is_empty]
    ordered: list[Storage] = []
    for store, group in _by_store(storages).items():
        extents = store.extents(group) if len(group) >= _MIN_SORTED else None
        if extents is not None:
            ordered += map(group.__getitem__, np.argsort(extents[0], kind="stable").tolist())
        elif not group[0]._is_empty:
            ordered += group
    return ordered


def _meter_for(storages: Iterable[Storage], progress: Progress | None) -> Meter:
    return Meter(progress, 0 if progress is None else sum(storage.nbytes for storage in storages))


# Loading.


class _Loader(Receiver):
    keeps_all = True
    batch_bytes = 4 * MiB  # the least for which numpy asks for huge pages

    def __init__(self, storages: list[Storage]) -> None:
        self._storages = storages
        self.placed: dict[Storage, Any] = {}

    def take_batch(self, first: int, placed: list[Placed | None]) -> None:
        self.placed.update(zip(self._storages[first : first + len(placed)], placed, strict=True))

    def memory_for(self, index: int) -> memoryview:
        storage = self._storages[index]
        pages = huge_pages(storage.nbytes)
        buffer = np.frombuffer(pages, np.uint8) if pages else new_array((storage.nbytes,))
        self.placed[storage] = buffer, 0
        return buffer.data


def read_all(
    storages: Collection[Storage], progress: Progress | None = None, *, mmap: bool = False
) -> dict[Storage, Placed]:
    """Distinct storages whole and checked, in writable memory. Empty ones are left out."""
    mapped = _map_all(storages) if mmap else {}
    wanted = in_file_order([s for s in storages if s not in mapped] if mapped else storages)
    parts = {s: s._store for s in wanted if type(s._store) is PartStore}
    if parts:
        wholes = (parts[storage].whole if storage in parts else storage for storage in wanted)
        wanted = in_file_order(dict.fromkeys(wholes))
    unchecked = _unchecked(mapped) if mapped else []
    meter = _meter_for([*wanted, *unchecked], progress)
    loader = _Loader(wanted)
    try:
        transfer(wanted, loader, meter)
        if mapped:
            transfer(unchecked, Receiver(), meter)
            _settle(mapped)
    except Error as error:
        for storage in (*parts, *mapped):
            if any(source._is_blamed(error) for source in sources_of(storage)):
                storage._blame(error)
        raise
    placed: dict[Storage, Placed] = loader.placed
    for storage, store in parts.items():
        buffer, start = placed[store.whole]
        start += store.start
        is_aligned = not start % alignment_of(storage)
        placed[storage] = (
            (buffer, start) if is_aligned else (buffer[start:][: storage.nbytes].copy(), 0)
        )
    placed.update(mapped)
    return placed


def _map_all(storages: Iterable[Storage]) -> dict[Storage, Placed]:
    own: Maps = {}
    maps = ((storage, storage._store.map(storage, own)) for storage in storages)
    return {storage: (data, 0) for storage, data in maps if data is not None}


def _unchecked(storages: Iterable[Storage]) -> list[Storage]:
    """Those with a checksum, among the storages that these are made of."""
    sources = dict.fromkeys(source for storage in storages for source in sources_of(storage))
    return in_file_order([source for source in sources if source._checksum is not None])


def _settle(storages: Iterable[Storage]) -> None:
    """Raise if a file has changed under storages that have no checksum."""
    check = Check()
    for storage in storages:
        if not storage._has_checksum:
            check.include(storage)
    check.finish()


def keep_in_memory(storage: Storage, placed: Placed, limits: Limits) -> None:
    """Point a storage at the bytes that were read for it, so that it outlasts its file."""
    if type(storage._store) is not ArrayStore:
        store = ArrayStore(_bytes_at(placed, storage), limits=limits)
        storage._redirect(Storage(store, 0, storage.nbytes))


# Verifying.


class _FaultFinder(Receiver):
    def __init__(self, storages: list[Storage], faults: dict[Hashable, Error]) -> None:
        self._storages = storages
        self._faults = faults

    def accepts_fault(self, index: int, error: Error) -> bool:
        if isinstance(error, LimitError):  # This says nothing of whether the file is damaged.
            return False
        self._faults.setdefault(self._storages[index]._identity, error.with_traceback(None))
        return True


def find_faults(storages: list[Storage], progress: Progress | None) -> dict[Hashable, Error]:
    """What is wrong with each storage that cannot be read back as it was written, by identity."""
    faults: dict[Hashable, Error] = {}
    meter = _meter_for(storages, progress)
    to_read = []
    for storage in storages:
        if storage._checksum is not None:
            to_read.append(storage)
            continue
        fault = fault_in(partial(_probe, storage, to_read, meter))
        if fault is not None:
            faults[storage._identity] = fault
            meter.advance(storage.nbytes)
    to_read = in_file_order(to_read)
    transfer(to_read, _FaultFinder(to_read, faults), meter)
    return faults


def _probe(storage: Storage, to_read: list[Storage], meter: Meter) -> None:
    storage._check_readable()
    if storage._has_checksum or storage.file_offset is None:
        to_read.append(storage)
    else:  # With no checksum, all that can be learnt is that the bytes are there.
        storage._read(max(storage.nbytes - 1, 0), storage.nbytes)
        meter.advance(storage.nbytes)


def fault_in(attempt: Callable[[], object]) -> Error | None:
    """The damage that an attempt runs into, if any."""
    try:
        attempt()
    except LimitError:  # This says nothing of whether the file is damaged.
        raise
    except Error as error:
        return error.with_traceback(None)  # Its frames hold buffers.
    return None
