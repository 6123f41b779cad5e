"""Dense tensors: views on storages."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from .._dtypes import Array, DType, from_ml_dtypes
from .._errors import Error, TooLargeError, UnsupportedError
from .._io.threads import SPAN
from .._lazy.signs import apply_signs, resolve_signs
from .._limits import Budget
from .._storage.arrays import array_of, lay_out, plain_array
from .._storage.check import Check
from .._storage.gather import gather, gather_into
from .._storage.memory import new_array
from .._storage.storage import ArrayStore, Storage, device_tag
from .._storage.view import Shape, View, as_shape, check_fits, checked_view, contiguous_view, select
from .._text import quote
from .._values import Device
from .base import BaseTensor
from .not_an_array import add_array_errors

# torch saves a CPU copy of these devices' tensors.
DEVICES_WITHOUT_STORAGE = ("xla", "maia", "mtia")


class Tensor(BaseTensor):
    """A dense tensor: a dtype, shape, stride and offset over a `Storage`. Nothing is read until
    values are asked for. Make one with `ptfmt.tensor`, `ptfmt.empty` or `Tensor.from_storage`.
    """

    # torch keeps these two as flags, and leaves the stored bytes as they were.
    _conj = False
    _neg = False
    _is_read_only = False  # whether an edit of its arrays might be mistaken for one of the file
    _host_copy_of: str | None = None  # an XLA-like device, whose tensors are saved from the CPU

    def __init__(self, storage: Storage, view: View) -> None:
        self.storage = storage
        self._view = view

    @staticmethod
    def from_storage(
        storage: Storage,
        dtype: object,
        shape: Any,
        stride: Any = None,
        storage_offset: int = 0,
        *,
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """A view of `storage`. Tensors on one storage share it in the saved file."""
        if not isinstance(storage, Storage):
            raise UnsupportedError(f"expected a ptfmt.Storage, not {quote(storage)}")
        view = contiguous_view(dense_dtype(dtype), as_shape(shape))
        stride = view.stride if stride is None else as_shape(stride, "stride")
        view = checked_view(view.dtype, view.shape, stride, as_shape(storage_offset, "offset")[0])
        check_fits(view, storage.nbytes)
        return Tensor(storage, view)._describe(requires_grad, parameter, attrs)

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def stride(self) -> Shape:
        """In elements, as torch counts them."""
        return self._view.stride

    @property
    def storage_offset(self) -> int:
        """In elements."""
        return self._view.offset

    @property
    def _dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return self._host_copy_of or self.storage.device

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def file_offset(self) -> int | None:
        """Where the first element lies in the file, or None if it has no place in one."""
        with self._named_in_errors():
            start = self.storage.file_offset
        return None if start is None else start + self._view.offset * self._dtype.itemsize

    def numpy(self) -> Array:
        """Read the values, checked against the CRC of their storage if it has one."""
        with self._named_in_errors():
            return self._guarded(self._values(self._view))

    def item(self) -> Any:
        """Read the one element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a tensor of {self.size:,} elements has no single value")
        return self.numpy().item()

    def raw(self) -> Array:
        """Read the stored bits, as unsigned integers of the dtype's width. Any dtype has them."""
        with self._named_in_errors():
            return self._guarded(gather(self.storage, self._view, self._dtype._raw))

    def unpack(self) -> Array:
        """Read float4 pairs as `ml_dtypes.float4_e2m1fn`, doubling the last dimension."""
        with self._named_in_errors():
            if self.torch_dtype != "float4_e2m1fn_x2":
                raise UnsupportedError(f"only float4 pairs can be unpacked, not {self.torch_dtype}")
            float4 = from_ml_dtypes("float4_e2m1fn", "0.5")
            self._budget().expand(2 * self.nbytes, "unpacking")
            pairs = np.atleast_1d(self.raw())
        halves = np.stack([pairs & 0x0F, pairs >> 4], axis=-1)  # the low half comes first
        values: Array = halves.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(float4)
        return values

    def read_into(self, out: Array) -> Array:
        """Read the values into `out`, which must have this shape and dtype, and return it."""
        with self._named_in_errors():
            wanted = self._dtype.numpy
            if not isinstance(out, np.ndarray) or not out.flags.writeable:
                raise UnsupportedError("read_into needs a writable numpy array")
            if out.shape != self.shape or out.dtype != wanted:
                raise UnsupportedError(
                    f"read_into needs a {self.torch_dtype} array of shape {self.shape}, not a "
                    f"{out.dtype} array of shape {out.shape}"
                )
            target = plain_array(out)
            check = Check(
                self.storage if self.nbytes == self.storage.nbytes else None, reports=True
            )
            gather_into(self.storage, self._view, target, check)
            check.finish()
            apply_signs(target, self._dtype, self._conj, self._neg)
        return out

    def is_filled(self, index: Any = ...) -> bool:
        """Whether every element that `index` picks has data. Only a skeleton's can lack some."""
        with self._named_in_errors():
            return self.storage._is_filled(self._view, index)

    def missing(self) -> list[tuple[Any, ...]]:
        """A short list of index tuples that cover what is unfilled. Only a skeleton has any."""
        with self._named_in_errors():
            return self.storage._missing(self._view)

    def __getitem__(self, index: Any) -> Array | Any:
        """Index as numpy does. Integers, slices and a leading list of rows read only their part."""
        with self._named_in_errors():
            view = select(self._view, index)
            if view is None:
                items = tuple(map(_plain_index, index if isinstance(index, tuple) else (index,)))
                view = select(self._view, items)
                if view is None:
                    return self._guarded(self._pick(items))
            values = self._guarded(self._values(view))
        items = index if isinstance(index, tuple) else (index,)
        return values if view.shape or any(item is ... for item in items) else values[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        """Fill part of a skeleton that was opened with mode "r+"."""
        try:
            if self._conj or self._neg:
                raise UnsupportedError("a conjugated or negated view cannot be assigned to")
            self.storage._assign(self._view, index, value)
        except Error:
            with self._named_in_errors():  # entered late, since rows may come by the million
                raise

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        shared = self.storage._is_mapped
        if copy is False and not shared:
            raise ValueError("a lazy tensor cannot become an array without a copy")
        values = self.numpy()
        must_copy = copy and (shared or self._is_read_only)
        if must_copy or (dtype is not None and values.dtype != dtype):
            with self._named_in_errors():
                self._budget().expand(values.nbytes, "a copy")
            return np.array(values, dtype)
        return values

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        if self.shape[0] > sys.maxsize:
            raise TooLargeError("a 32-bit Python has no len() this large; use .shape[0]")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0] if self.shape else len(self)))

    def _with_view(self, view: View) -> Tensor:
        """Another view of the same storage, under the same name and flags."""
        twin = self._copy()
        twin._view = view
        return twin

    def _guarded(self, values: Array) -> Array:
        if self._is_read_only and isinstance(values, np.ndarray):
            values.flags.writeable = False
        return values

    def _values(self, view: View) -> Array:
        values = gather(self.storage, view, view.dtype.numpy)
        return resolve_signs(values, self._conj, self._neg) if self._conj or self._neg else values

    def _pick(self, items: tuple[Any, ...]) -> Any:
        """Advanced indexing. Rows of an embedding table are the case worth reading alone."""
        rows = np.asarray(items[0]) if isinstance(items[0], (list, np.ndarray)) else None
        if rows is not None and rows.dtype.kind == "b" and rows.shape == self.shape[:1] != ():
            rows = np.flatnonzero(rows)
        elif type(items[0]) is list and not items[0]:  # numpy would make it one of floats
            rows = np.empty(0, np.int64)
        slices = all(isinstance(item, slice) or item is ... for item in items[1:])
        if (
            rows is None
            or rows.dtype.kind not in "iu"
            or not self.shape
            or not self.shape[0]
            or not slices
        ):
            self._budget().expand(self.nbytes, "advanced indexing")
            return self.numpy()[items]
        for extreme in (int(rows.min()), int(rows.max())) if rows.size else ():
            self._view.part((extreme, *items[1:]))  # It raises for an index that is out of range.
        view = self._view.part((slice(None), *items[1:]))
        picked = self._rows(view, rows.ravel().astype(np.int64) % self.shape[0])
        return picked.reshape(rows.shape + picked.shape[1:])

    def _rows(self, view: View, rows: Array) -> Array:
        """The listed rows of `view`. Those that lie close together are read together."""
        row_bytes = view.nbytes // view.shape[0]
        self._budget().expand(len(rows) * row_bytes, "advanced indexing")
        picked = new_array((len(rows), *view.shape[1:]), view.dtype.numpy)
        if not len(rows):
            return picked
        order = np.argsort(rows)
        rows = rows[order]
        gap = self.storage._hints.gap if self.storage.has_data else 0
        max_skipped = gap // max(abs(view.byte_strides[0]), 1)
        max_rows = max(SPAN // max(row_bytes, 1), 1)
        is_break = (np.diff(rows) > max_skipped + 1) | (np.diff(rows // max_rows) > 0)
        bounds = [0, *(np.flatnonzero(is_break) + 1).tolist(), len(rows)]
        for start, stop in pairwise(bounds):
            first, last = int(rows[start]), int(rows[stop - 1])
            run = self._values(view.part(slice(first, last + 1)))
            picked[order[start:stop]] = run if first == last else run[rows[start:stop] - first]
        return picked

    def _budget(self) -> Budget:
        """A fresh account for one call that may make more bytes than the storage holds."""
        self.storage._check_readable()
        return Budget(self.storage._limits, self.storage.nbytes)

    def _details(self) -> list[str]:
        words = [] if self._view.is_contiguous else [f"stride {quote(self.stride)}"]
        if self._conj:
            words.append("conj")
        if self._neg:
            words.append("neg")
        return words if self.storage.has_data else [*words, "no data"]


add_array_errors(Tensor)


def _plain_index(item: Any) -> Any:
    """One item of an index, with a range or another library's tensor as an integer or an array."""
    if isinstance(item, range):
        return np.arange(item.start, item.stop, item.step)
    if not hasattr(item, "__array__") or isinstance(item, np.generic):
        return item
    array = array_of(item)
    return int(array) if not array.ndim and array.dtype.kind in "iu" else array


def tensor(
    array: Array,
    *,
    device: str | Device = "cpu",
    requires_grad: bool = False,
    parameter: bool = False,
    attrs: Mapping[str, Any] | None = None,
) -> Tensor:
    """Wrap an array, without copying it, to save it with what an ndarray cannot carry."""
    array = plain_array(array)
    view, in_order = lay_out(array)
    tag = device_tag(device)
    if tag == "meta":
        storage = Storage.empty(view.nbytes, view.dtype, device=tag)
    else:
        storage = Storage(ArrayStore(in_order, array), 0, view.nbytes, view.dtype, tag)
    return _on_device(storage, view)._describe(requires_grad, parameter, attrs)


def empty(
    shape: Any,
    dtype: object,
    *,
    device: str | Device = "cpu",
    requires_grad: bool = False,
    parameter: bool = False,
    attrs: Mapping[str, Any] | None = None,
) -> Tensor:
    """A tensor with no data: reserved space in a skeleton, or meta with `device="meta"`."""
    view = _empty_view(dense_dtype(dtype), *as_shape(shape))
    storage = Storage.empty(view.nbytes, view.dtype, device=device)
    return _on_device(storage, view)._describe(requires_grad, parameter, attrs)


@functools.lru_cache(maxsize=256, typed=True)  # a model repeats a few shapes many times
def _empty_view(dtype: DType, *shape: int) -> View:
    return contiguous_view(dtype, shape)


def _on_device(storage: Storage, view: View) -> Tensor:
    made = Tensor(storage, view)
    if storage.device.partition(":")[0] in DEVICES_WITHOUT_STORAGE:
        made._host_copy_of, storage.device = storage.device, "cpu"
    return made


def dense_dtype(dtype: object) -> DType:
    found = DType(dtype)
    if found.kind == "quantized":
        raise UnsupportedError(f"{found.name} needs a scale: use ptfmt.QuantizedTensor")
    return found


def dense_parts(value: Any) -> list[Tensor]:
    """The lazy dense tensors that hold the data of a tensor of any kind. Other values have none."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, BaseTensor):
        return []
    return [part for part in value._parts().values() if isinstance(part, Tensor)]


def make_read_only(values: Iterable[Any]) -> None:
    """Have the tensors among `values` give arrays that cannot be changed."""
    for value in values:
        for part in dense_parts(value):
            part._is_read_only = True


def storages_of(value: Any) -> list[Storage]:
    """The storages behind a tensor of any kind, or a bare storage itself."""
    if isinstance(value, Storage):
        return [value]
    return [part.storage for part in dense_parts(value)]
