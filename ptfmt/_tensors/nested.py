"""Nested tensors: lists of dense items of one dtype and rank, but of different sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._errors import CorruptError, UnsupportedError
from .._limits import Budget, Limits
from .._storage.arrays import bytes_of, plain_array
from .._storage.view import Shape, checked_view
from .._text import quote
from .composite import (
    CompositeTensor,
    Part,
    allocate,
    as_index,
    as_part,
    check_index,
    check_shape,
    in_blocks,
    read,
)
from .dense import Tensor

RaggedShape = tuple[int | None, ...]
NESTED_PARTS = ("buffer", "sizes", "strides", "offsets")
_ITEM_BYTES = 256  # what an ndarray object takes, with the numbers that describe it


class RaggedTensor(CompositeTensor):
    """What the strided and the jagged kind share."""

    _ADVICE = "use .unbind() or .to_padded(fill)"

    @property
    def size(self) -> int:
        """The number of stored elements, counting any that lie between items."""
        size: int = getattr(self, self._MAIN).size
        return size

    def __len__(self) -> int:
        return self.shape[0]

    def unbind(self) -> list[Array]:
        """The items, as views of one array."""
        with self._named_in_errors():
            budget = self._budget()
            return self._ready(budget)._items()

    def to_padded(self, fill: Any, *, limits: Limits | None = None) -> Array:
        """The items in one array, each padded with `fill` to the largest size in each dimension."""
        with self._named_in_errors():
            budget = self._budget(limits)
            ready, filler = self._ready(budget), _exactly(fill, self.dtype)
            padded = allocate(self._dtype, (len(self), *ready._largest()), budget, "padding")
            items = ready._items()
        padded[...] = filler
        for number, item in enumerate(items):
            padded[number, ...][tuple(slice(size) for size in item.shape)] = item
        return padded

    def _ready(self, budget: Budget) -> RaggedTensor:
        budget.expand(_ITEM_BYTES * len(self), "the list of items")
        return self._checked(budget)

    def _items(self) -> list[Array]:
        raise NotImplementedError

    def _largest(self) -> Shape:
        """The largest size of any item in each dimension."""
        raise NotImplementedError


class NestedTensor(RaggedTensor):
    """torch's strided nested tensor, whose items may differ in every dimension.

    Item i is the view of the vector `buffer` that has the shape `sizes[i]` and the strides
    `strides[i]`, and starts at `offsets[i]`. `NestedTensor.from_arrays` works these out.
    """

    _MAIN = "buffer"
    layout = "strided"

    def __init__(
        self,
        buffer: Part,
        sizes: Any,
        strides: Any,
        offsets: Any,
        *,
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.buffer = as_part(buffer)
        self.sizes = as_index(sizes, "sizes")
        self.strides = as_index(strides, "strides")
        self.offsets = as_index(offsets, "offsets")
        self._finish(requires_grad, parameter, attrs)

    @classmethod
    def from_arrays(cls, arrays: Iterable[Array], **options: Any) -> NestedTensor:
        """Copy arrays of one dtype and rank into one buffer. The options are the constructor's."""
        items = like_items(arrays)
        sizes = np.array([item.shape for item in items], np.int64).reshape(
            len(items), items[0].ndim
        )
        strides = np.ones_like(sizes)
        strides[:, :-1] = np.cumprod(sizes[:, :0:-1], axis=1)[:, ::-1]
        counts = sizes.prod(axis=1)
        buffer = np.concatenate([item.reshape(-1) for item in items])
        return cls(buffer, sizes, strides, counts.cumsum() - counts, **options)

    @property
    def shape(self) -> RaggedShape:  # type: ignore[override]
        """The number of items, then None for each of their dimensions: see `sizes`."""
        return len(self.sizes), *[None] * self.sizes.shape[1]

    def _part_names(self) -> tuple[str, ...]:
        return NESTED_PARTS

    def _check_form(self) -> None:
        if self.buffer.ndim != 1 or self.sizes.ndim != 2:
            raise CorruptError(
                f"buffer and sizes have the shapes {quote(self.buffer.shape)} and "
                f"{quote(self.sizes.shape)}, but must be a vector and a matrix"
            )
        self._limits.check("dimensions", self.sizes.shape[1] + 1, "the number of dimensions")
        view = self.buffer._view if isinstance(self.buffer, Tensor) else None
        if view is not None and view.size and (view.offset or not view.is_contiguous):
            raise UnsupportedError(
                "the buffer does not fill its storage from the start, and torch would take the "
                "items from the storage regardless; use a copy of it"
            )
        for name in NESTED_PARTS[1:]:
            check_index(getattr(self, name), name, ("int64",))
        reason = f"sizes of shape {quote(self.sizes.shape)}"
        check_shape(self.strides, "strides", self.sizes.shape, reason)
        check_shape(self.offsets, "offsets", self.sizes.shape[:1], reason)

    def _check_contents(self) -> None:
        done = 0
        for offsets, sizes, strides in in_blocks(self.offsets, self.sizes, self.strides):
            negative = (offsets < 0) | (sizes < 0).any(axis=1) | (strides < 0).any(axis=1)
            # In floats the sum cannot wrap around, and is exact up to any real buffer's length.
            last = offsets + ((sizes - 1.0) * strides).sum(axis=1)
            wrong = negative | (sizes.all(axis=1) & (last >= self.buffer.size))
            if wrong.any():
                at = int(wrong.argmax())
                raise CorruptError(
                    f"item {done + at:,} has the shape {quote(tuple(sizes[at].tolist()))}, strides "
                    f"{quote(tuple(strides[at].tolist()))} and offset {offsets[at]:,}, which do "
                    f"not lie in a buffer of {self.buffer.size:,} elements"
                )
            done += len(offsets)

    def _items(self) -> list[Array]:
        buffer, dtype = read(self.buffer), self._dtype
        if not buffer.flags.c_contiguous:
            buffer = buffer.copy()
        memory = bytes_of(buffer)
        rows = zip(*(read(part).tolist() for part in self._index_parts()), strict=True)
        views = (checked_view(dtype, size, step, at, self._limits) for size, step, at in rows)
        return [view.on(memory, buffer.dtype) for view in views]

    def _largest(self) -> Shape:
        return tuple(read(self.sizes).max(axis=0, initial=0).tolist())


def like_items(arrays: Iterable[Array]) -> list[Array]:
    """The arrays, if there are some and they have one dtype and rank."""
    if not isinstance(arrays, Iterable):
        raise UnsupportedError(f"expected a list of arrays, not {quote(arrays)}")
    items = [read(item) if isinstance(item, Tensor) else plain_array(item) for item in arrays]
    if not items:
        raise UnsupportedError("a nested tensor needs at least one array, to have a dtype")
    forms = [(DType(item.dtype).name, item.ndim) for item in items]
    for number, (dtype, rank) in enumerate(forms):
        if (dtype, rank) != forms[0]:
            raise CorruptError(
                f"item {number:,} is {dtype} of rank {rank}, but item 0 is {forms[0][0]} of rank "
                f"{forms[0][1]}"
            )
    return items


def _exactly(fill: Any, dtype: np.dtype[Any]) -> Array:
    """`fill` as `dtype`. A float may be rounded, but -1 must not turn into 255, nor 0.5 into 0."""
    kind = DType(dtype).kind
    number: Any = (
        fill.item() if isinstance(fill, (np.generic, np.ndarray)) and not fill.ndim else fill
    )
    if isinstance(number, (int, float)) or (kind == "complex" and isinstance(number, complex)):
        with suppress(OverflowError, ValueError), np.errstate(all="ignore"):
            if kind in ("float", "complex"):
                wide = np.array(number, np.complex128 if kind == "complex" else np.float64)
                filler = wide.astype(dtype)
                back = filler.astype(wide.dtype)
                if np.isnan(back) == np.isnan(wide) and np.isinf(back) == np.isinf(wide):
                    return filler
            else:
                low, high = (0, 1) if kind == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
                if low <= int(number.real) == number.real <= high:
                    return np.array(int(number.real), dtype)
    raise UnsupportedError(f"{quote(number)} cannot fill an array of {dtype.name}")
