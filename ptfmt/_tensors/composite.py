"""What sparse, quantized and nested tensors share: each is a few dense parts and a rule.

The rule is checked in two steps. `_check_form` looks at dtypes and shapes, so it costs nothing and
runs as soon as the tensor is made. `_check_contents` reads the indices, so for a tensor in a file
it waits for `load`, `verify` or the first use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from .._dtypes import Array, DType
from .._errors import CorruptError, UnsupportedError
from .._limits import DEFAULT_LIMITS, Budget, Limits
from .._storage.arrays import plain_array
from .._storage.boxes import blocks
from .._storage.memory import check_addressable, new_array
from .._storage.view import Shape, View, contiguous_view
from .._text import quote
from .base import BaseTensor
from .dense import Tensor, tensor

Part = Tensor | Array
"""A dense piece of a tensor: lazy in `ck.tree`, an ndarray after `load`."""

_C = TypeVar("_C", bound="CompositeTensor")
PART_COST = 2048  # making or checking one part, in the bytes of `Budget.repeat`
_BLOCK = 1 << 18  # elements checked at a time, so that checking takes a few MiB


class CompositeTensor(BaseTensor):
    """A tensor made of dense parts, which are public attributes."""

    _MAIN: ClassVar[str]  # the part that has the elements
    _limits = DEFAULT_LIMITS  # those that its file was opened with

    def _finish(
        self, requires_grad: bool, parameter: bool, attrs: Mapping[str, Any] | None
    ) -> None:
        """The last step of a public constructor."""
        self._validate(self._budget())
        inherited = getattr(getattr(self, self._MAIN), "requires_grad", False)
        self._describe(requires_grad or inherited, parameter, attrs)

    @property
    def _dtype(self) -> DType:
        return dtype_of(getattr(self, self._MAIN))

    @property
    def device(self) -> str:
        return device_of(getattr(self, self._MAIN))

    def _part_names(self) -> tuple[str, ...]:
        """In the order in which torch saves them."""
        raise NotImplementedError

    def _check_form(self) -> None:
        """Raise unless the dtypes and shapes of the parts fit together."""
        raise NotImplementedError

    def _check_contents(self) -> None:
        """Raise unless the values of `_index_parts` are in range. It reads them in blocks."""

    def _parts(self) -> dict[str, Part]:
        return {name: getattr(self, name) for name in self._part_names()}

    def _index_parts(self) -> list[Part]:
        return [part for name, part in self._parts().items() if name != self._MAIN]

    def _with_parts(self: _C, convert: Callable[[Part], Part]) -> _C:
        twin = self._copy()
        vars(twin).update({name: convert(part) for name, part in self._parts().items()})
        return twin

    def _validate(self, budget: Budget, *, read: bool = True) -> None:
        """Indices that are meta or unfilled are let be, and so are lazy ones unless `read`."""
        with self._named_in_errors():
            for name, part in self._parts().items():
                if not isinstance(part, (Tensor, np.ndarray)):
                    raise UnsupportedError(f"{name} must be an array, not {quote(part)}")
            self._check_form()
            indices = self._index_parts()
            if all(isinstance(part, np.ndarray) or (read and part.is_filled()) for part in indices):
                overhead = PART_COST * (1 + len(indices) + self.ndim // 4)
                budget.repeat(overhead + sum(part.nbytes for part in indices), "checking indices")
                self._check_contents()

    def _checked(self: _C, budget: Budget) -> _C:
        """A validated copy whose index parts are arrays."""
        ready = self._copy()
        for name, part in self._parts().items():
            if name != self._MAIN:
                setattr(ready, name, read(part))
        ready._validate(budget)
        return ready

    def _budget(self, limits: Limits | None = None) -> Budget:
        """A fresh account for one call. It grows with the bytes that are really stored."""
        return Budget(limits or self._limits, sum(map(_stored_bytes, self._parts().values())))

    def _details(self) -> list[str]:
        lazy = [part for part in self._parts().values() if isinstance(part, Tensor)]
        return [] if all(part.storage.has_data for part in lazy) else ["no data"]


def dtype_of(part: Part) -> DType:
    return part._dtype if isinstance(part, Tensor) else DType(part.dtype)


def device_of(part: Part) -> str:
    return part.device if isinstance(part, Tensor) else "cpu"


def read(part: Part) -> Array:
    return part.numpy() if isinstance(part, Tensor) else part


def _stored_bytes(part: Part) -> int:
    if isinstance(part, Tensor):
        return part.storage.nbytes if part.storage.has_data else 0
    if not isinstance(part, np.ndarray):
        return 0
    low, high = View(DType("uint8"), part.shape, part.strides).byte_range
    return min(part.nbytes, high - low + part.itemsize)


def as_part(value: Any) -> Part:
    """A constructor's argument that holds elements."""
    if isinstance(value, Tensor):
        return value
    array = plain_array(value)
    DType(array.dtype)
    return array


def as_index(value: Any, name: str, *, keep_int32: bool = False) -> Part:
    """A constructor's argument that holds indices: any integers, which become int64."""
    if isinstance(value, Tensor):
        return value
    array = as_numbers(value, name)
    if array.size and array.dtype.kind not in "iu":
        raise CorruptError(f"{name} must be integers, not {array.dtype.name}")
    return array if keep_int32 and array.dtype == np.int32 else array.astype(np.int64, copy=False)


def as_numbers(value: Any, name: str) -> Array:
    """An array as it is, or the array for a list of numbers."""
    try:
        if not isinstance(value, (list, tuple, range)):
            return plain_array(value)
        array = np.array(value)
    except ValueError:
        raise UnsupportedError(f"{name} must be an array or an even list of numbers") from None
    # numpy gives Python's integers 32 bits on some platforms, where torch always gives 64.
    return array.astype(np.int64, copy=False) if array.dtype == np.dtype(int) else array


def beside(main: Part, part: Part) -> Part:
    """`part` with the device tag of `main`, since torch refuses a tensor spread over devices."""
    device = device_of(main)
    if device_of(part) == device:
        return part
    if isinstance(part, Tensor):
        raise CorruptError(f"the parts are on both {quote(device)} and {quote(part.device)}")
    return tensor(part, device=device)


def check_index(part: Part, name: str, dtypes: tuple[str, ...] = ("int64", "int32")) -> None:
    if dtype_of(part).name not in dtypes:
        raise CorruptError(f"{name} must be {' or '.join(dtypes)}, not {dtype_of(part).name}")


def check_shape(part: Part, name: str, wanted: Shape, reason: str) -> None:
    if part.shape != wanted:
        raise CorruptError(
            f"{name} has the shape {quote(part.shape)}, but needs {quote(wanted)} for {reason}"
        )


def window(part: Part, index: Any) -> Part:
    """`part[index]`, unread if the part is lazy. The index must keep it an array."""
    if not isinstance(part, Tensor):
        selected: Array = part[index]
        return selected
    return part._with_view(part._view.part(index))


def in_blocks(*parts: Part) -> Iterator[list[Array]]:
    """Matching pieces of index parts, as int64. The first part's shape must begin the others'."""
    if parts[0].size:
        widest = max(part.size for part in parts) // parts[0].size
        for index in blocks(parts[0].shape, max(_BLOCK // widest, 1)):
            yield [part[index].astype(np.int64, copy=False) for part in parts]


def check_below(part: Part, name: str, stop: int, reason: str) -> None:
    """Raise unless every index is at least 0 and below `stop`."""
    for (block,) in in_blocks(part):
        for extreme in (int(block.min()), int(block.max())):
            if not 0 <= extreme < stop:
                raise CorruptError(f"{name} holds {extreme:,}, which is out of range for {reason}")


def check_ascending(part: Part, name: str) -> None:
    """Raise if the indices ever decrease along the last axis."""
    for before, after in in_blocks(window(part, np.s_[..., :-1]), window(part, np.s_[..., 1:])):
        if (falls := after < before).any():
            raise CorruptError(f"{name} decrease, from {before[falls][0]:,} to {after[falls][0]:,}")


def allocate(dtype: DType, shape: Shape, budget: Budget, what: str) -> Array:
    """Zeros, once the budget has allowed them."""
    budget.expand(View(dtype, shape, ()).nbytes, what)
    view = contiguous_view(dtype, shape, budget.limits)
    check_addressable(shape, dtype.itemsize)
    return view.on(new_array((view.nbytes,), zeroed=True), dtype.numpy)
