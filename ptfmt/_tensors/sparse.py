"""Sparse tensors, in torch's five layouts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._dtypes import Array
from .._errors import CorruptError, UnsupportedError
from .._limits import Limits
from .._storage.view import Shape, as_shape, checked_counts
from .._text import quote, quote_all
from .._values import TensorLayout
from .composite import (
    CompositeTensor,
    Part,
    allocate,
    as_index,
    as_part,
    beside,
    check_ascending,
    check_below,
    check_index,
    check_shape,
    dtype_of,
    in_blocks,
    read,
    window,
)

COO = "sparse_coo"
INDEX_NAMES = {
    COO: ("indices",),
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_ENTRY_BYTES = 32  # of working space for each stored entry, while densifying


class SparseTensor(CompositeTensor):
    """A sparse tensor: `values`, and the index arrays that place them, under torch's names.

    The layout "sparse_coo" has `indices`; "sparse_csr" and "sparse_bsr" have `crow_indices` and
    `col_indices`; "sparse_csc" and "sparse_bsc" have `ccol_indices` and `row_indices`. Where there
    are two, the constructor takes them as a pair, and they are also called `compressed_indices`
    and `plain_indices`.
    """

    _MAIN = "values"
    _ADVICE = "use .to_dense(), or .values and its indices"

    layout: str
    values: Part
    indices: Part
    crow_indices: Part
    col_indices: Part
    ccol_indices: Part
    row_indices: Part
    is_coalesced: bool  # COO only: whether the indices are declared sorted and distinct

    def __init__(
        self,
        indices: Any,
        values: Part,
        shape: Any,
        layout: str | TensorLayout = COO,
        *,
        is_coalesced: bool | None = None,
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.layout = _layout_name(layout)
        self.values = as_part(values)
        self._shape = checked_counts(as_shape(shape), "shape")
        names = INDEX_NAMES[self.layout]
        if self.layout == COO:
            parts = [as_index(indices, "indices")]
            # torch's default: fewer than two entries cannot be out of order.
            few = self.values.shape[:1] < (2,)
            self.is_coalesced = few if is_coalesced is None else bool(is_coalesced)
        elif is_coalesced is not None:
            raise UnsupportedError(f"is_coalesced belongs to {COO}, not to {self.layout}")
        elif isinstance(indices, (tuple, list)) and len(indices) == 2:
            narrow = all(getattr(part, "dtype", None) == np.int32 for part in indices)
            parts = [as_index(indices[n], names[n], keep_int32=narrow) for n in range(2)]
        else:
            raise UnsupportedError(f"{self.layout} takes the pair ({', '.join(names)}) as indices")
        vars(self).update(zip(names, parts, strict=True))
        self._finish(requires_grad, parameter, attrs)
        self._check_order()
        vars(self).update({name: beside(self.values, getattr(self, name)) for name in names})

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def nnz(self) -> int:
        """The number of stored entries; in a batched tensor, of one matrix."""
        return self._index_parts()[-1].shape[-1]

    @property
    def compressed_indices(self) -> Part:
        return self.crow_indices if self._by_row else self.ccol_indices

    @property
    def plain_indices(self) -> Part:
        return self.col_indices if self._by_row else self.row_indices

    def to_dense(self, *, limits: Limits | None = None) -> Array:
        """The whole array. Entries at one position add up, as in torch."""
        with self._named_in_errors():
            if self.torch_dtype == "float8_e8m0fnu":
                raise UnsupportedError("float8_e8m0fnu has no zero to fill a dense array with")
            budget = self._budget(limits)
            dense = allocate(self._dtype, self.shape, budget, "the dense array")
            ready, values = self._checked(budget), read(self.values)
            if not values.size:
                return dense
            count = self.nnz if self.layout == COO else self.plain_indices.size
            budget.expand(values.nbytes + _ENTRY_BYTES * count, "the dense array")
        target, index = ready._positions(dense)
        values = values.reshape(count, *target.shape[len(index) :])
        with np.errstate(all="ignore"):
            if (np.diff(np.ravel_multi_index(index, target.shape[: len(index)])) > 0).all():
                target[index] += values
            else:
                np.add.at(target, index, values)
        return dense

    def _dense_values(self) -> Array:
        return self.to_dense()

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse` array of the same layout. scipy has no BSC, so that is BSR."""
        with self._named_in_errors():
            try:
                from scipy import sparse
            except ImportError:
                raise UnsupportedError("to_scipy needs scipy: pip install scipy") from None
            if self.ndim != 2 or self.values.ndim != 1 + len(self._block):
                raise UnsupportedError(
                    "scipy takes matrices with no batch or dense dimensions; use .to_dense()"
                )
            if self.dtype == np.float16 or self._dtype._ml_dtypes:
                raise UnsupportedError(f"scipy has no {self.torch_dtype}; use .to_dense()")
            budget = self._budget()
            new_pointers = 8 * self.shape[0] if self._is("bsc") else 0
            budget.expand(self.nbytes + new_pointers, "the scipy array")
            parts = [np.array(read(part)) for part in self._checked(budget)._parts().values()]
        values = parts[-1].astype(self.dtype, copy=False)
        if self.layout == COO:
            return sparse.coo_array((values, tuple(parts[0])), self.shape)
        if self._is("bsc"):
            return sparse.bsr_array((values.swapaxes(1, 2), parts[1], parts[0]), self.shape[::-1]).T
        make = getattr(sparse, f"{self.layout.removeprefix('sparse_')}_array")
        return make((values, parts[1], parts[0]), self.shape)

    def _part_names(self) -> tuple[str, ...]:
        return (*INDEX_NAMES[self.layout], "values")

    def _is(self, *layouts: str) -> bool:
        return self.layout.removeprefix("sparse_") in layouts

    @property
    def _by_row(self) -> bool:
        return self._is("csr", "bsr")

    @property
    def _batch(self) -> Shape:
        return self.compressed_indices.shape[:-1]

    @property
    def _block(self) -> Shape:
        """The rows and columns of one entry, or () outside the block layouts."""
        return self.values.shape[len(self._batch) + 1 :][:2] if self._is("bsr", "bsc") else ()

    @property
    def _grid(self) -> Shape:
        """How many lines a compressed matrix has, and how many places along each."""
        sizes = zip(self.shape[len(self._batch) :], self._block or (1, 1), strict=False)
        counts = tuple(size // step for size, step in sizes)
        return counts if self._by_row else counts[::-1]

    def _check_form(self) -> None:
        if math.prod(self.shape) >= 1 << 63:
            raise CorruptError(f"the shape {quote(self.shape)} is too large to address")
        for name in INDEX_NAMES[self.layout]:
            check_index(getattr(self, name), name)
        reason = f"a {self.layout} tensor of shape {quote(self.shape)}"
        if self.layout != COO:
            self._check_compressed_form(reason)
        elif self.indices.ndim != 2 or len(self.indices) > self.ndim:
            raise CorruptError(
                f"indices has the shape {quote(self.indices.shape)}, but needs a row for each "
                f"sparse dimension of {reason}"
            )
        else:
            check_shape(self.values, "values", (self.nnz, *self.shape[len(self.indices) :]), reason)

    def _check_compressed_form(self, reason: str) -> None:
        first, second = INDEX_NAMES[self.layout]
        compressed, plain = self.compressed_indices, self.plain_indices
        if dtype_of(compressed) is not dtype_of(plain):
            raise CorruptError(f"{first} and {second} must have one dtype")
        if not 1 <= compressed.ndim == plain.ndim < self.ndim:
            raise CorruptError(
                f"{first} and {second} have the shapes {quote(compressed.shape)} and "
                f"{quote(plain.shape)}, which do not suit {reason}"
            )
        split, block = len(self._batch), self._block
        batch, matrix, dense = self.shape[:split], self.shape[split:][:2], self.shape[split + 2 :]
        if self._is("bsr", "bsc") and not (
            len(block) == 2 and all(b and n % b == 0 for n, b in zip(matrix, block, strict=True))
        ):
            raise CorruptError(
                f"values has the shape {quote(self.values.shape)}, whose blocks do not tile "
                f"{reason}"
            )
        check_shape(compressed, first, (*batch, self._grid[0] + 1), reason)
        check_shape(plain, second, (*batch, self.nnz), reason)
        check_shape(self.values, "values", (*batch, self.nnz, *block, *dense), reason)

    def _check_contents(self) -> None:
        if self.layout == COO:
            for dim, size in enumerate(self.shape[: len(self.indices)]):
                reason = f"dimension {dim}, of size {size:,}"
                check_below(window(self.indices, dim), "indices", size, reason)
            return
        first, second = INDEX_NAMES[self.layout]
        check_ascending(self.compressed_indices, first)
        ends = (window(self.compressed_indices, np.s_[..., at]) for at in (0, -1))
        for start, stop in in_blocks(*ends):
            if (wrong := (start != 0) | (stop != self.nnz)).any():
                raise CorruptError(
                    f"{first} run from {start[wrong][0]:,} to {stop[wrong][0]:,}, not from 0 to "
                    f"the number of entries, {self.nnz:,}"
                )
        places = "columns" if self._by_row else "rows"
        if self._block:
            places = f"block {places}"
        check_below(self.plain_indices, second, self._grid[1], f"{self._grid[1]:,} {places}")

    def _check_order(self) -> None:
        """torch's kernels trust this order. Only a file that torch wrote is allowed to break it."""
        lazy = [part for part in self._index_parts() if not isinstance(part, np.ndarray)]
        if not all(part.is_filled() for part in lazy):
            return
        if self.layout == COO and not self.is_coalesced:
            return
        if are_ascending(self._index()):
            return
        if self.layout == COO:
            raise CorruptError("is_coalesced is set, but the indices are not sorted and distinct")
        raise CorruptError(
            f"{INDEX_NAMES[self.layout][1]} must be sorted and distinct in each "
            f"{'row' if self._by_row else 'column'}; scipy's .sum_duplicates() makes them so"
        )

    def _index(self) -> tuple[Array, ...]:
        """Each entry's position; in a compressed layout, as (matrix, line, place)."""
        if self.layout == COO:
            return tuple(read(self.indices)) or (np.zeros(self.nnz, np.int64),)
        counts = np.diff(read(self.compressed_indices)).ravel()
        lines = np.repeat(np.arange(len(counts)), counts.astype(np.intp, copy=False))
        return *np.divmod(lines, self._grid[0] or 1), read(self.plain_indices).ravel()

    def _positions(self, dense: Array) -> tuple[Array, tuple[Array, ...]]:
        """A view of `dense`, and the index into it that picks the stored entries."""
        if self.layout == COO:
            return dense if len(self.indices) else dense[np.newaxis], self._index()
        rows, columns = self._grid if self._by_row else self._grid[::-1]
        height, width = self._block or (1, 1)
        tiles = dense.reshape(math.prod(self._batch), rows, height, columns, width, -1)
        return tiles.transpose(0, *((1, 3) if self._by_row else (3, 1)), 2, 4, 5), self._index()

    def _details(self) -> list[str]:
        uncoalesced = ["uncoalesced"] if self.layout == COO and not self.is_coalesced else []
        return [self.layout, f"nnz {self.nnz:,}", *uncoalesced, *super()._details()]


def _layout_name(layout: object) -> str:
    name = layout.name if isinstance(layout, TensorLayout) else layout
    for known in INDEX_NAMES:
        if isinstance(name, str) and name.removeprefix("torch.") in (
            known,
            known.removeprefix("sparse_"),
        ):
            return known
    raise UnsupportedError(f"the layout {quote(name)} is not one of {quote_all(INDEX_NAMES)}")


def are_ascending(index: Sequence[Array] | Array) -> bool:
    """Whether positions, given as a row for each dimension, are sorted and distinct."""
    later = np.zeros(max(len(index[0]) - 1, 0), bool)
    for row in reversed(index):
        later = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & later)
    return bool(later.all())
