"""Stores that are made of other storages, and so inherit their checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from .._dtypes import UINT8, Array, Bytes, DType
from .._errors import Error
from .._io.threads import PIECE, SPAN, ranges
from .._storage.boxes import Box, blocks, box_of, fill_range, shape_of, slices_of
from .._storage.gather import Walk, gather_into
from .._storage.storage import SMALL, Check, Storage, Store
from .._storage.view import View, c_strides
from .casting import narrowed, widened
from .signs import resolve_signs

CHUNK = 1 << 18
Watcher = Callable[[Array, Array], None]
"""Is shown each block of a cast, on any thread: the values, and the bits that they became."""

_ALIGNMENT = 16  # enough for every dtype
_S = TypeVar("_S", bound="DerivedStore")


class DerivedStore(Store):
    """One storage whose bytes come from `parts`. A subclass supplies `derive`.

    Two stores with the same `recipe` and the same parts stand for the same bytes, so tensors on
    them are tied. With no recipe, a store is only ever itself.
    """

    recipe: Hashable = None

    def __init__(self, parts: Sequence[Storage]) -> None:
        self.parts = parts
        self.suppliers = [part._store for part in parts]  # as they were when this store was made
        self.parallel = True
        for number, part in enumerate(parts):
            store = part._store
            if number == 0:
                self.file, self.limits, self.gap = store.file, store.limits, store.gap
            if store.file is None:
                self.file = None
            self.parallel &= store.parallel
            self.remote |= store.remote
            self.reads_at_once |= store.reads_at_once
            self.sequential |= store.sequential
            self.piece = max(self.piece, store.piece)
            self.gap = min(self.gap, store.gap)

    @classmethod
    def behind(cls: type[_S], storage: Storage) -> _S | None:
        """A storage's store if it is of this class, so that a chain of them can be run as one."""
        return storage._store if isinstance(storage._store, cls) else None

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        """Fill `out` from byte `start` on. Every read of a part is to be given `check`."""
        raise NotImplementedError

    def derive_view(self, view: View, out: Array, check: Check | None) -> bool:
        """Fill `out` from a view in storage order, if there is a better way than byte ranges."""
        return False

    def finish_parts(self, check: Check) -> None:
        for part in self.parts:
            check.finish(part)

    def as_storage(self, nbytes: int, dtype: DType | None) -> Storage:
        """The storage, with the device tag of its first part."""
        return Storage(self, 0, nbytes, dtype, self.parts[0].device, self.parts[0]._tag)

    def read_into(self, storage: Storage, start: int, out: memoryview) -> None:
        self.read_under(None, storage, start, out)

    def read_under(
        self, check: Check | None, storage: Storage, start: int, out: memoryview
    ) -> None:
        try:
            self.derive(start, out, check)
        except Error as error:
            raise self.error_at(storage, error) from None

    def gather_into(self, storage: Storage, view: View, out: Array, check: Check | None) -> bool:
        try:
            return self.derive_view(view, out, check)
        except Error as error:
            raise self.error_at(storage, error) from None

    def finish(self, check: Check, storage: Storage) -> None:
        Walk.end(check)
        try:
            self.finish_parts(check)
        except Error as error:
            raise self.error_at(storage, error) from None

    def check_readable(self, storage: Storage, nbytes: int) -> None:
        try:
            for part in self.parts:
                part._check_readable()
        except Error as error:
            raise self.error_at(storage, error) from None

    def has_checksum(self, storage: Storage) -> bool:
        return all(part._has_checksum for part in self.parts)

    def has_data(self, storage: Storage) -> bool:
        return all(part.has_data for part in self.parts)

    def identity(self, storage: Storage) -> Hashable:
        if self.recipe is None:
            return super().identity(storage)
        return self.recipe, *(part._identity for part in self.parts)


class ComputedStore(DerivedStore):
    """The elements of a tensor of `shape`, in C order, of which any box can be made alone.

    A subclass supplies `compute`. Every read, be it a range of bytes or a strided view, is turned
    into boxes.
    """

    piece = SPAN  # Each box has a cost of its own, so large ones pay.

    def __init__(self, dtype: DType, shape: tuple[int, ...], parts: Sequence[Storage]) -> None:
        super().__init__(parts)
        self.whole = View(dtype, shape, c_strides(shape))
        # A job of whole rows is one box, where any other is three.
        row = next((size for size in self.whole.byte_strides if size <= SPAN), 1)
        self.span = SPAN - SPAN % row

    def compute(self, box: Box, out: Array, check: Check | None) -> None:
        """Fill `out`, which has the shape of `box` and the raw dtype, and may be strided."""
        raise NotImplementedError

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        fill = partial(self.compute, check=check)
        fill_range(self.whole.shape, self.whole.dtype._raw, start, out, fill)

    def derive_view(self, view: View, out: Array, check: Check | None) -> bool:
        box = box_of(view, self.whole)
        if box is not None:
            # The shapes differ only by axes of one element, so this is never a copy.
            self.compute(box, out.reshape(shape_of(box)), check)
        return box is not None


def copy_of(storage: Storage, view: View) -> Storage:
    """A storage of the elements of `view`, in C order. Nothing is read until it is."""
    if view.is_contiguous:
        return _SliceStore(storage, view.byte_range[0]).as_storage(view.nbytes, storage.dtype)
    return _ViewStore(storage, view).as_storage(view.nbytes, storage.dtype)


def cast_of(
    storage: Storage, source: DType, target: DType, *, negate: bool, watch: Watcher | None
) -> Storage:
    """A storage of `source` floats as one of `target` floats. Nothing is read until it is."""
    nbytes = storage.nbytes // source.itemsize * target.itemsize
    return _CastStore(storage, source, target, negate, watch).as_storage(nbytes, target)


def after_header(storage: Storage, header: bytes, dtype: DType | None) -> Storage:
    """The rest of a storage whose first bytes were read already, and found to be `header`."""
    store = _SliceStore(storage, len(header), header)
    return store.as_storage(storage.nbytes - len(header), dtype)


def swapped(storage: Storage, width: int) -> Storage:
    """A big-endian storage as a little-endian one. If it already is that, the width is changed."""
    stored = storage._store.parts[0] if isinstance(storage._store, _SwappedStore) else storage
    store = _SwappedStore(stored, width)
    return Storage(store, 0, storage.nbytes, storage.dtype, storage.device, storage._tag)


def sources_of(storage: Storage) -> list[Storage]:
    """The storages at the bottom of all that `storage` is made of, or else itself."""
    seen, waiting, sources = {storage}, [storage], []
    while waiting:
        current = waiting.pop()
        if isinstance(current._store, DerivedStore):
            parts = set(current._store.parts) - seen
            seen |= parts
            waiting += parts
        else:
            sources.append(current)
    return sources


def swap_width(storage: Storage) -> int | None:
    """The width that `swapped` gave a storage, or None if it is not one of those."""
    return storage._store.width if isinstance(storage._store, _SwappedStore) else None


class _SliceStore(DerivedStore):
    """A stretch of another storage."""

    def __init__(self, whole: Storage, offset: int, header: bytes = b"") -> None:
        super().__init__([whole])
        self._whole = whole
        self._offset = offset
        self._header = header

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        whole, offset = self._whole, self._offset
        if self._header and offset + len(out) == whole.nbytes <= SMALL:
            # One short read is then checked at once, with no account to keep.
            with_header = memoryview(bytearray(whole.nbytes))
            whole._read_into(0, with_header, check)
            out[:] = with_header[offset:]
        else:
            whole._read_into(offset + start, out, check)

    def finish_parts(self, check: Check) -> None:
        if self._header and check.has_noted(self._whole):  # This spares a read, or a request.
            check.note(self._whole, 0, self._header)
            check.count(self._whole, len(self._header))
        check.finish(self._whole)

    def has_data(self, storage: Storage) -> bool:
        stretch = View(UINT8, (storage.nbytes,), (1,), self._offset)
        return self._whole.has_data or self._whole._is_filled(stretch)

    def file_offset(self, storage: Storage) -> int | None:
        start = self._whole.file_offset
        return None if start is None else start + self._offset

    def map(self, storage: Storage) -> Bytes | None:
        whole = None if self._offset % _ALIGNMENT else self._whole._store.map(self._whole)
        return None if whole is None else whole[self._offset : self._offset + storage.nbytes]


class _ViewStore(ComputedStore):
    """The elements of a strided view of another storage."""

    def __init__(self, source: Storage, view: View) -> None:
        super().__init__(view.dtype, view.shape, [source])
        self._source = source
        self._view = view

    def compute(self, box: Box, out: Array, check: Check | None) -> None:
        if check is None:
            gather_into(self._source, self._view.part(slices_of(box)), out)
        else:
            Walk.of(check).gather_box(self._source, self._view, box, out, check)

    def has_data(self, storage: Storage) -> bool:
        return self._source.has_data or self._source._is_filled(self._view)


class _SwappedStore(DerivedStore):
    """Another storage with the bytes of each number reversed."""

    def __init__(self, stored: Storage, width: int) -> None:
        super().__init__([stored])
        self.width = width
        self.recipe = "swapped", width
        self.original = stored

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        stored, width, stop = self.parts[0], self.width, start + len(out)
        low, high = start - start % width, min(stop + -stop % width, stored.nbytes)
        numbers = out if (low, high) == (start, stop) else memoryview(bytearray(high - low))
        stored._read_into(low, numbers, check)
        self._swap(numbers)
        if numbers is not out:
            out[:] = numbers[start - low : stop - low]

    def translate(self, data: Bytes) -> Bytes:
        numbers = data.copy()
        self._swap(numbers.data)
        return numbers

    def _swap(self, numbers: memoryview) -> None:
        if self.width > 1:
            count = len(numbers) // self.width
            np.frombuffer(numbers, f"u{self.width}", count).byteswap(inplace=True)


class _CastStore(DerivedStore):
    """Another storage with each of its floats rounded, or widened."""

    computed = True

    def __init__(
        self,
        stored: Storage,
        source: DType,
        target: DType,
        negate: bool,
        report: Watcher | None,
    ) -> None:
        super().__init__([stored])
        self.recipe = "cast", source, target, negate
        self._source, self._target, self._negate = source, target, negate
        self._report = report
        self.original = stored

    def derive(self, start: int, out: memoryview, check: Check | None) -> None:
        stored, width, itemsize = self.parts[0], self._source.itemsize, self._target.itemsize
        first, count = start // itemsize, len(out) // itemsize
        is_aligned = start % itemsize == len(out) % itemsize == 0
        if is_aligned and count and (count <= CHUNK or self.piece == PIECE):  # the usual read
            rounded = np.frombuffer(out, self._target._raw)
            buffer = np.empty(min(count, CHUNK), self._source._raw)
            for low, high in ranges(0, count, CHUNK):
                bits = buffer[: high - low]
                stored._read_into((first + low) * width, bits.view(np.uint8).data, check)
                rounded[low:high] = self._round(bits)
            return

        def fill(box: Box, block: Array) -> None:
            self.derive_view(View(self._target, block.shape, (1,), box[0].start), block, check)

        fill_range((stored.nbytes // width,), self._target._raw, start, out, fill)

    def translate(self, data: Bytes) -> Bytes:
        bits = np.frombuffer(data, self._source._raw, len(data) // self._source.itemsize)
        return self._round(bits).view(np.uint8)

    def derive_view(self, view: View, out: Array, check: Check | None) -> bool:
        if view.dtype.itemsize != self._target.itemsize:
            return False
        view = view._replace(dtype=self._source)
        for index in blocks(view.shape, self.piece // self._source.itemsize):
            target = out[index]
            bits = np.empty(target.shape, self._source._raw)
            gather_into(self.parts[0], view.part(index), bits, check)
            for chunk in blocks(target.shape, CHUNK):
                target[chunk] = self._round(bits[chunk].reshape(-1)).reshape(target[chunk].shape)
        return True

    def _round(self, bits: Array) -> Array:
        if self._negate:
            bits = resolve_signs(bits.view(self._source.numpy), False, True).view(bits.dtype)
        values = widened(bits, self._source)
        with np.errstate(all="ignore"):
            rounded = narrowed(values, self._target).view(self._target._raw)
        if self._report is not None:
            self._report(values, rounded)
        return rounded
