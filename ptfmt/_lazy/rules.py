"""The ways to make a box of a lazy tensor from parts of its operands.

A rule reads nothing itself. It yields each part that it wants and is sent the values, so that
`LazyStore` can run a chain of any length without recursion.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._dtypes import Array, DType
from .._storage.boxes import Box, blocks, overlap, shape_of, slices_of
from .._storage.storage import Storage
from .._storage.tiles import copy_into
from .._storage.view import Shape, View
from .callbacks import block_dtype, call, function_key
from .casting import CHUNK, cast, widened


class Operand(NamedTuple):
    """All that decides the values of a dense tensor."""

    storage: Storage
    view: View
    conj: bool = False
    neg: bool = False


class Request(NamedTuple):
    """Asks for the bits of a box of an operand: in `out`, or else in a new array."""

    operand: int
    box: Box
    out: Array | None = None


Requests = Generator[Request, Array, Array]


class Rule:
    key: Hashable  # equal for rules that make the same of the same operands
    is_pointwise = False  # whether it holds a block of each operand, so that boxes must be small
    is_repeatable = True  # whether the same operands always give the same values

    def needs(self, box: Box, count: int) -> Iterator[tuple[int, Box]]:
        """The boxes of its `count` operands that `box` is made from."""
        return ((number, box) for number in range(count))

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        """Give the bits of `box`: in `out`, or else in a new array.

        `order` lists the operands in the order that takes the least memory.
        """
        raise NotImplementedError


class Unary(Rule):
    """Each element is made from the same one of a single operand, whatever its shape."""

    def convert(self, bits: Array, dtype: DType) -> Array:
        """The result for some of the operand's bits, which are left as they are."""
        raise NotImplementedError

    def convert_all(
        self, rules: Sequence[Any], bits: Array, bounds: list[int], dtype: DType
    ) -> Array:
        """`convert` for several rules of this key, whose whole operands lie between `bounds`."""
        return self.convert(bits, dtype)

    def fill(self, bits: Array, out: Array | None, dtype: DType) -> Array:
        out = np.empty(bits.shape, dtype._raw) if out is None else out
        for index in blocks(bits.shape, CHUNK):
            out[index] = self.convert(bits[index], dtype)
        return out

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        return self.fill((yield Request(0, box)), out, dtype)


class Copy(Unary):
    """The elements of one operand, whose view does the indexing, transposing or reshaping."""

    def __init__(self, key: str = "copy") -> None:
        self.key = key

    def convert(self, bits: Array, dtype: DType) -> Array:
        return bits

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        return (yield Request(0, box, out))


class CastWatcher(Protocol):
    """Is shown each block of a cast, on any thread: the values, and the bits that they became."""

    def watch(self, values: Array, rounded: Array) -> None: ...

    def sees_loss(self, values: Array, rounded: Array) -> bool:
        """If not, no watcher need be shown the whole storages that the block is made of."""


class Cast(Unary):
    """One operand of dtype `source`, in the tensor's own."""

    is_pointwise = True

    def __init__(self, source: DType, watcher: CastWatcher | None = None) -> None:
        self.key = "cast" if watcher is None else "watched cast"
        self._source = source
        self._watcher = watcher

    def convert(self, bits: Array, dtype: DType) -> Array:
        values = widened(bits.reshape(-1), self._source)
        rounded = cast(values, self._source, dtype)
        if self._watcher is not None:
            self._watcher.watch(values, rounded)
        return rounded.reshape(bits.shape)

    def convert_all(
        self, rules: Sequence[Any], bits: Array, bounds: list[int], dtype: DType
    ) -> Array:
        values = widened(bits, self._source)
        rounded = cast(values, self._source, dtype)
        if self._watcher is not None and self._watcher.sees_loss(values, rounded):
            for rule, (start, stop) in zip(rules, pairwise(bounds), strict=True):
                rule._watcher.watch(values[start:stop], rounded[start:stop])
        return rounded


class Swap(Unary):
    """One operand of unsigned integers, with the bytes of each reversed."""

    key = "swap"
    is_pointwise = True

    def convert(self, bits: Array, dtype: DType) -> Array:
        return bits.byteswap()

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        return (yield Request(0, box, out)).byteswap(inplace=True)


class Join(Rule):
    """Operands that each fill one box of the tensor, given by its offsets and its sizes."""

    def __init__(self, offsets: Sequence[Shape], sizes: Sequence[Shape]) -> None:
        self.key = "join", tuple(offsets)
        self._offsets = offsets
        self._sizes = sizes
        self._lows = np.array(offsets, np.int64, ndmin=2)
        self._highs = self._lows + np.array(sizes, np.int64, ndmin=2)

    def needs(self, box: Box, count: int) -> Iterator[tuple[int, Box]]:
        return ((number, part) for number, part, _ in self._parts(box))

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        if out is None:
            out = np.empty(shape_of(box), dtype._raw)
        for number, part, place in self._parts(box):
            yield Request(number, part, out[place])
        return out

    def _parts(self, box: Box) -> Iterator[tuple[int, Box, Any]]:
        """Each operand that `box` meets, with the box of it, and that one's index in `box`."""
        firsts, lasts = [axis[0] for axis in box], [axis[-1] for axis in box]
        is_near = ((self._lows <= lasts) & (self._highs > firsts)).all(axis=1)
        for number in np.flatnonzero(is_near).tolist():
            cuts = list(map(overlap, box, self._offsets[number], self._sizes[number]))
            part = tuple(inside for _, inside in cuts)
            if all(part):
                yield number, part, (*(place for place, _ in cuts), ...)


class Apply(Rule):
    """`fn` of matching blocks. Each of `arguments` is a number, or the next operand's dtype."""

    is_pointwise = True

    def __init__(self, fn: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._fn = fn
        self._arguments = arguments
        self.is_repeatable = isinstance(fn, np.ufunc) and vars(np).get(fn.__name__) is fn
        self._places = [at for at, item in enumerate(arguments) if isinstance(item, DType)]

    @property
    def key(self) -> Hashable:  # type: ignore[override]
        return "apply", function_key(self._fn), tuple(map(_argument_key, self._arguments))

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        # numpy turns what it computes from 0-d arrays into scalars, with other rules for dtypes.
        shape = shape_of(box) or (1,)
        arguments = list(self._arguments)
        for number in order:
            at = self._places[number]
            bits = yield Request(number, box)
            arguments[at] = bits.view(block_dtype(arguments[at])).reshape(shape)
        return copied(call(self._fn, arguments, shape, dtype).reshape(shape_of(box)), out)


def _argument_key(item: Any) -> tuple[type, object]:
    """Numbers that are equal may yet give different results, as 0.0 and -0.0 do."""
    if isinstance(item, (DType, int)):
        return type(item), item
    return type(item), np.asarray(item).tobytes()


class Generate(Rule):
    """What `fn` gives for the slices of each box.

    With no operand there is no tie to keep, just as two calls of `torch.zeros` share no memory.
    """

    is_repeatable = False

    def __init__(self, fn: Callable[[tuple[slice, ...]], Any]) -> None:
        self._fn = fn

    @property
    def key(self) -> Hashable:  # type: ignore[override]
        return "generate", id(self)

    def steps(self, box: Box, out: Array | None, dtype: DType, order: Sequence[int]) -> Requests:
        yield from ()
        exact = tuple(range(axis[0], axis[-1] + 1, axis.step) for axis in box)
        return copied(call(self._fn, [slices_of(exact)], shape_of(box), dtype), out)


class Slice(Generate):
    """The boxes of another library's array. Tensors of the same array are tied."""

    def __init__(self, array: Any, take: Callable[[Any, Any], Any] = operator.getitem) -> None:
        super().__init__(partial(take, array))
        self._array = array

    @property
    def key(self) -> Hashable:  # type: ignore[override]
        return "slice", id(self._array)


def copied(values: Array, out: Array | None) -> Array:
    """`values` in `out`, or else in a new array."""
    if out is None:
        return values.copy()
    copy_into(out, values)
    return out
