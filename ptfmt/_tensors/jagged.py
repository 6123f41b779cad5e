"""Nested jagged tensors, whose items differ in one dimension only."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import Array
from .._errors import CorruptError
from .._storage.view import Shape
from .._text import quote
from .composite import (
    Part,
    as_index,
    as_part,
    beside,
    check_ascending,
    check_below,
    check_index,
    check_shape,
    in_blocks,
    read,
    window,
)
from .nested import RaggedShape, RaggedTensor, like_items


class Spelling(NamedTuple):
    """How a file wrote a jagged tensor, kept so that it can be written the same way again.

    The keys are the file's own string objects, since a pickle's bytes depend on identity.
    """

    field_keys: tuple[str, ...]
    state_keys: tuple[str, ...]
    cache: dict[str, Any]


class JaggedTensor(RaggedTensor):
    """torch's nested tensor of layout `torch.jagged`.

    The items are joined along axis `ragged_idx - 1` of `values`. Item i starts at `offsets[i]`,
    and has `lengths[i]` entries or, with no lengths, ends at `offsets[i + 1]`. `min_seqlen` and
    `max_seqlen` are torch's cached bounds on those lengths, or None.
    """

    _MAIN = "values"
    layout = "jagged"

    _spelling: Spelling | None = None
    _bounds_may_be_stale = False  # whether they or the items were set, not taken from a file

    def __init__(
        self,
        values: Part,
        offsets: Any,
        lengths: Any = None,
        ragged_idx: int = 1,
        *,
        min_seqlen: int | None = None,
        max_seqlen: int | None = None,
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.values = as_part(values)
        self.offsets = as_index(offsets, "offsets", keep_int32=True)
        self.lengths = None if lengths is None else as_index(lengths, "lengths", keep_int32=True)
        self.ragged_idx: int = _plain(ragged_idx)
        self.min_seqlen: int | None = _plain(min_seqlen)
        self.max_seqlen: int | None = _plain(max_seqlen)
        self._finish(requires_grad, parameter, attrs)
        self._check_cached_bounds()
        self.offsets = beside(self.values, self.offsets)
        if self.lengths is not None:
            self.lengths = beside(self.values, self.lengths)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("offsets", "lengths", "min_seqlen", "max_seqlen"):
            self._bounds_may_be_stale = True

    @classmethod
    def from_arrays(
        cls, arrays: Iterable[Array], ragged_idx: int | None = None, **options: Any
    ) -> JaggedTensor:
        """Join arrays that differ in one dimension, which is found if it is not given.

        `ragged_idx` counts the batch dimension, so 1 means the arrays' first. The options are
        the constructor's.
        """
        items = like_items(arrays)
        shapes = np.array([item.shape for item in items]).reshape(len(items), items[0].ndim)
        differing = np.flatnonzero((shapes != shapes[0]).any(axis=0)).tolist()
        ragged_idx = _plain(min(differing, default=0) + 1 if ragged_idx is None else ragged_idx)
        _check_ragged_idx(ragged_idx, items[0].shape)
        for axis in differing:
            if axis != ragged_idx - 1:
                raise CorruptError(
                    f"the arrays may differ only along their axis {ragged_idx - 1}, but differ "
                    f"along axis {axis}; a ptfmt.NestedTensor can hold them"
                )
        offsets = np.cumsum([0, *shapes[:, ragged_idx - 1].tolist()], dtype=np.int64)
        return cls(np.concatenate(items, ragged_idx - 1), offsets, None, ragged_idx, **options)

    @property
    def shape(self) -> RaggedShape:  # type: ignore[override]
        """The number of items, then their shape, with None for the ragged dimension."""
        before, after = self.values.shape[: self._axis], self.values.shape[self.ragged_idx :]
        return len(self.offsets) - 1, *before, None, *after

    @property
    def _axis(self) -> int:
        return self.ragged_idx - 1

    def _part_names(self) -> tuple[str, ...]:
        return ("values", "offsets") if self.lengths is None else ("values", "offsets", "lengths")

    def _check_form(self) -> None:
        _check_ragged_idx(self.ragged_idx, self.values.shape)
        check_index(self.offsets, "offsets")
        if self.offsets.ndim != 1 or not self.offsets.size:
            raise CorruptError(
                f"offsets has the shape {quote(self.offsets.shape)}, but must be a vector with one "
                "entry more than there are items"
            )
        if self.lengths is not None:
            check_index(self.lengths, "lengths")
            check_shape(self.lengths, "lengths", (len(self),), f"{self.offsets.size:,} offsets")
        for name in ("min_seqlen", "max_seqlen"):
            bound = getattr(self, name)
            if bound is not None and not (type(bound) is int and 0 <= bound < 1 << 60):
                raise CorruptError(f"{name} is {quote(bound)}, not a length")

    def _check_contents(self) -> None:
        total = self.values.shape[self._axis]
        extent = f"values with {total:,} entries along axis {self._axis}"
        if self.lengths is None:
            check_below(self.offsets, "offsets", total + 1, extent)
            check_ascending(self.offsets, "offsets")
            return
        # With lengths, items may come in any order or overlap, and the last offset is unused.
        starts = window(self.offsets, np.s_[:-1])
        check_below(starts, "offsets", total + 1, extent)
        for start, length in in_blocks(starts, self.lengths):
            if (wrong := (length < 0) | (length > total - start)).any():
                raise CorruptError(
                    f"lengths holds {length[wrong][0]:,} for the offset {start[wrong][0]:,}, "
                    f"which is out of range for {extent}"
                )

    def _check_cached_bounds(self) -> None:
        """torch believes them, and would cut items short. A file's own are not read for this."""
        if not len(self) or (self.min_seqlen is None and self.max_seqlen is None):
            return
        lazy = [part for part in self._index_parts() if not isinstance(part, np.ndarray)]
        if lazy and not (self._bounds_may_be_stale and all(part.is_filled() for part in lazy)):
            return
        lengths = self._item_lengths()
        low, high = int(lengths.min()), int(lengths.max())
        too_long = self.max_seqlen is not None and high > self.max_seqlen
        if too_long or low < (self.min_seqlen or 0):
            raise CorruptError(
                f"the items have {low:,} to {high:,} entries, outside min_seqlen="
                f"{self.min_seqlen} and max_seqlen={self.max_seqlen}; set those to None"
            )

    def _item_lengths(self) -> Array:
        return np.diff(read(self.offsets)) if self.lengths is None else read(self.lengths)

    def _items(self) -> list[Array]:
        values, before = read(self.values), (slice(None),) * self._axis
        spans = zip(read(self.offsets).tolist(), self._item_lengths().tolist(), strict=False)
        return [values[(*before, slice(start, start + length))] for start, length in spans]

    def _largest(self) -> Shape:
        longest = int(self._item_lengths().max(initial=0))
        return tuple(longest if size is None else size for size in self.shape[1:])

    def _details(self) -> list[str]:
        words = [f"{self.values.shape[self._axis]:,} entries"]
        if self.lengths is not None:
            words.append("with lengths")
        return words + super()._details()


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Integral) else number


def _check_ragged_idx(ragged_idx: object, shape: Shape) -> None:
    if type(ragged_idx) is not int or not 1 <= ragged_idx <= len(shape):
        raise CorruptError(
            f"ragged_idx is {quote(ragged_idx)}, but must be from 1 to the rank of the values, "
            f"which have the shape {quote(shape)}"
        )
