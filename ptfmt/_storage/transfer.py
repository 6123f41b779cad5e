"""Work on many storages at once, whatever stores they have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from .._errors import Error, LimitError
from .._io.threads import SPAN, Job, Meter, Progress, run_jobs
from .._limits import Limits
from .storage import SMALL, ArrayStore, EmptyStore, Placed, Storage, Store, read_each

_V = TypeVar("_V")


def read_all(
    storages: Collection[Storage], progress: Progress | None = None, *, mmap: bool = False
) -> dict[Storage, Placed]:
    """Read distinct storages whole and checked, or map them. Empty ones are left out."""
    placed: dict[Storage, Placed] = {}
    if mmap:
        for storage in storages:
            mapped = storage._store.map(storage)
            if mapped is not None:
                placed[storage] = mapped, 0
        for group in _by_store(placed).values():
            group[0]._check_readable()
        storages = [storage for storage in storages if storage not in placed]
    groups = _by_store(storages)
    meter = Meter(progress)
    if progress is not None:
        meter.total = sum(storage.nbytes for group in groups.values() for storage in group)
    singles: list[Storage] = []
    translated: dict[Storage, Storage] = {}
    for store, group in groups.items():
        if store.batches:
            placed.update(zip(group, store.read_many(group, meter), strict=True))
        elif store.original is not None and 0 < group[0].nbytes <= SMALL:
            translated.update(dict.fromkeys(group, store.original))
        else:
            singles += group
    if translated:
        singles += _read_translated(translated, placed, meter)
    if singles:
        placed.update(zip(singles, read_each(singles, meter), strict=True))
    return placed


def _read_translated(
    originals: dict[Storage, Storage], placed: dict[Storage, Placed], meter: Meter
) -> list[Storage]:
    """Add small storages to `placed`, reading together those that they are made from.

    What meets a fault is given back, to be read alone so that the error names the right storage.
    """
    left = []
    for batch in _in_spans(list(originals)):
        try:
            found = read_all(dict.fromkeys(originals[storage] for storage in batch))
        except Error:
            found = {}
        for storage in batch:
            original = originals[storage]
            if original in found:
                buffer, start = found[original]
                data = buffer[start : start + original.nbytes]
                placed[storage] = storage._store.translate(data), 0
                meter.advance(storage.nbytes)
            else:
                left.append(storage)
    return left


def keep_in_memory(storage: Storage, placed: Placed, limits: Limits) -> None:
    """Point a storage at the bytes that were read for it, so that it outlasts its file."""
    if type(storage._store) is not ArrayStore:
        buffer, start = placed
        store = ArrayStore(buffer[start : start + storage.nbytes], limits=limits)
        storage._redirect(Storage(store, 0, storage.nbytes))


def find_faults(storages: list[Storage], progress: Progress | None) -> dict[Hashable, Error]:
    """What is wrong with each storage that cannot be read back as it was written, by identity."""
    faults: dict[Hashable, Error] = {}

    def read_alone(storage: Storage) -> int:
        fault = fault_in(partial(_read_through, storage))
        if fault is not None:
            faults[storage._identity] = fault
        return storage.nbytes

    def read_together(batch: list[Storage]) -> int:
        if fault_in(partial(read_all, batch)) is None:
            return sum(storage.nbytes for storage in batch)
        return sum(map(read_alone, batch))

    batched: list[Storage] = []
    small: list[Job] = []
    large: list[Storage] = []
    for storage in storages:
        if storage.nbytes > SMALL:
            large.append(storage)
        elif storage._store.batches and storage._has_checksum:
            batched.append(storage)
        else:
            small.append(partial(read_alone, storage))
    small += [partial(read_together, batch) for batch in _batches(batched)]
    meter = Meter(progress, sum(storage.nbytes for storage in storages))
    run_jobs(small, meter, parallel=False)
    parallel = all(storage._store.parallel for storage in large)
    run_jobs([partial(read_alone, storage) for storage in large], meter, parallel=parallel)
    return faults


def fault_in(attempt: Callable[[], object]) -> Error | None:
    """The damage that an attempt runs into, if any."""
    try:
        attempt()
    except LimitError:  # This says nothing of whether the file is damaged.
        raise
    except Error as error:
        return error.with_traceback(None)  # Its frames hold buffers.
    return None


def _read_through(storage: Storage) -> None:
    storage._check_readable()
    if storage._has_checksum or storage.file_offset is None:
        for _ in storage._stream():
            pass
    else:  # With no checksum, all that can be learnt is that the bytes are there.
        storage._read(max(storage.nbytes - 1, 0), storage.nbytes)


def _by_store(storages: Iterable[Storage]) -> dict[Store, list[Storage]]:
    groups: dict[Store, list[Storage]] = {}
    for store, neighbours in groupby(storages, attrgetter("_store")):
        if type(store) is not EmptyStore:
            groups.setdefault(store, []).extend(neighbours)
    return groups


def _batches(storages: Iterable[Storage]) -> Iterator[list[Storage]]:
    """Groups from one store that are about a span in size."""
    for group in _by_store(storages).values():
        yield from _in_spans(group)


def _in_spans(storages: list[Storage]) -> Iterator[list[Storage]]:
    start = size = 0
    for end, storage in enumerate(storages, 1):
        size += storage.nbytes
        if size >= SPAN or end == len(storages):
            yield storages[start:end]
            start, size = end, 0


class FileStorageMap(Generic[_V]):
    """Values for storages that lie in files. It keeps no storage alive, and no file open."""

    def __init__(self) -> None:
        self._by_store: WeakKeyDictionary[Store, dict[Any, _V]] = WeakKeyDictionary()

    def get(self, storage: Storage) -> _V | None:
        store, key = storage._anchor
        return self._by_store.get(store, {}).get(key)

    def set(self, storage: Storage, value: _V) -> None:
        """A storage in memory is passed over, since its bytes may change."""
        if storage._store.file is not None:
            store, key = storage._anchor
            self._by_store.setdefault(store, {})[key] = value
