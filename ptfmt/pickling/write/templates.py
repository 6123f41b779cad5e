"""The emitter's fast path: a plain tensor's whole record in one step.

Once every global is in the memo and memo indices take four bytes, two tensors of one shape differ
only in their key and in their PUT indices, which all rise by the same amount. So the bytes after
the key are kept as one large integer, with a second that has a 1 at each index, and a record is
`constant + first_index * ones`. Anything else is left to the emitter, which writes the same bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ...dtypes import Array, DType
from ...opaque import Global
from ...storage.arrays import is_flat, lay_out
from ...storage.view import Shape, View
from ...tensors.base import check_differentiable
from ...tensors.dense import Tensor
from .. import opcodes as op
from ..globals import known
from .keys import StorageKeys
from .memo import Memo

SHARED_LOCATIONS = ("cpu", "meta", "mps")
"""torch returns these as literals. It builds the others, such as "cuda:0", anew for each use."""

_FORM = attrgetter("dtype", "shape", "strides")
_VIEW = attrgetter("view")
_ROOM_FOR_PUT = bytes(5)


class _Frame(NamedTuple):
    """The opcodes that do not depend on the shape."""

    head: bytes
    device: tuple[bytes, ...]  # with a PUT between, if there are two
    flags: bytes
    closing: bytes


class _Template(NamedTuple):
    view: View
    head: bytes  # up to the key
    constant: int
    ones: int
    length: int
    puts: int

    def spell(self, key: int, first_put: int) -> bytes:
        _, head, constant, ones, length, _ = self
        digits, tail = b"%d" % key, (constant + first_put * ones).to_bytes(length, "little")
        return b"%b%c\0\0\0%b%b" % (head, len(digits), digits, tail)


class Templates:
    """Writes to an emitter's output, with that emitter's memo and storage keys."""

    def __init__(self, out: bytearray, memo: Memo, keys: StorageKeys) -> None:
        self._out = out
        self._memo = memo
        self._keys = keys
        self._known: dict[tuple[Any, ...], _Template] = {}
        self._frames: dict[tuple[DType, str, bool], _Frame] = {}

    def write_array(self, array: Array) -> bool:
        """Write `array` if a template can, and say whether it did."""
        template = self._known.get(_FORM(array)) or self._for_array(array)
        if template is None:
            return False
        key = self._keys.key_for_array(array, template.view, array)
        return self._write(template, key, array)

    def write_tensor(self, tensor: Tensor) -> bool:
        template = self._for_tensor(tensor)
        if template is None:
            return False
        return self._write(template, self._keys.key_for(tensor, tensor._view.dtype), tensor)

    def write_items(self, run: Sequence[Any]) -> bool:
        """The same for a dict's keys and values in turn, if the keys are new strings and the values
        are new and of one kind: arrays, tensors, or the entries of a state_dict's `_metadata`."""
        if not self._known:  # none can be made until some tensors have been written
            return False
        names, values = run[0::2], run[1::2]
        kind = type(values[0])
        if kind not in (np.ndarray, Tensor, dict) or set(map(type, values)) != {kind}:
            return False
        if set(map(type, names)) != {str} or max(map(len, names)) >= 1 << 30:
            return False
        if kind is dict and set(map(len, values)) != {1}:
            return False
        ids = set(map(id, run))
        if len(ids) < len(run) or not self._memo.by_identity.keys().isdisjoint(ids):
            return False
        if kind is dict:
            return self._write_versions(names, values)
        return self._write_named(names, values)

    def _write_named(self, names: Sequence[str], values: Sequence[Any]) -> bool:
        templates: list[Any]
        if type(values[0]) is Tensor:
            templates = list(map(self._for_tensor, values))
            keys = self._keys.add_tensors(values) if all(templates) else None
        else:
            cached = self._known.get
            templates = [cached(_FORM(array)) or self._for_array(array) for array in values]
            keys = self._keys.add_arrays(values, map(_VIEW, templates)) if all(templates) else None
        if keys is None:
            return False
        entries = [1 + template.puts for template in templates]
        indices = self._memo.add_named_tensors(names, values, entries)
        parts: list[bytes] = []
        for name, index, key, template in zip(names, indices, keys, templates, strict=True):
            parts += op.text(name), op.put(index), template.spell(key, index + 1)
        self._out += b"".join(parts)
        return True

    def _write_versions(self, names: Sequence[str], tables: Sequence[dict[Any, Any]]) -> bool:
        """Each module has a dict such as {"version": 1}, whose key was written before."""
        written = self._memo.by_identity
        items = []
        for table in tables:
            ((key, number),) = table.items()
            if type(number) is not int or not 0 <= number < 256 or id(key) not in written:
                return False
            items.append(op.get(written[id(key)]) + op.integer(number) + op.SETITEM)
        indices = self._memo.add_named(names, tables, [2] * len(names))
        parts: list[bytes] = []
        for name, index, item in zip(names, indices, items, strict=True):
            parts += op.text(name), op.put(index), op.EMPTY_DICT, op.put(index + 1), item
        self._out += b"".join(parts)
        return True

    def _write(self, template: _Template, key: int, value: Any) -> bool:
        if key < len(self._memo.storage_keys):  # a shared storage
            return False
        self._out += template.spell(key, self._memo.add_tensor(value, template.puts))
        return True

    def _for_array(self, array: Array) -> _Template | None:
        if not is_flat(array):
            return None
        return self._make(_FORM(array), lay_out(array)[0], array.nbytes, "cpu", False)

    def _for_tensor(self, tensor: Tensor) -> _Template | None:
        if tensor.is_parameter or tensor._attrs or tensor._conj or tensor._neg:
            return None
        if tensor._class is not None or tensor._host_copy_of:
            return None
        storage = tensor.storage
        form = tensor._view, storage.nbytes, storage.device, bool(tensor.requires_grad)
        return self._known.get(form) or self._make(form, *form)

    def _make(
        self, form: tuple[Any, ...], view: View, nbytes: int, device: str, requires_grad: bool
    ) -> _Template | None:
        kind = view.dtype, device, requires_grad
        frame = self._frames.get(kind) or self._make_frame(*kind)
        if frame is None:
            return None
        count = nbytes // view.dtype.itemsize if view.dtype._storage_class else nbytes
        *device_put, before = frame.device
        segments = [b"", *device_put, before + op.integer(count) + op.TUPLE]
        geometry = op.BINPERSID + op.integer(view.offset)
        if view.shape:
            segments += geometry + _tuple(view.shape), _tuple(view.stride), frame.flags
        else:  # an empty tuple gets no PUT
            segments.append(geometry + 2 * op.EMPTY_TUPLE + frame.flags)
        segments += frame.closing, op.REDUCE
        puts, ones, length = _numbering(*map(len, segments))
        constant = int.from_bytes(_ROOM_FOR_PUT.join(segments), "little") + puts
        template = _Template(view, frame.head, constant, ones, length, len(segments))
        self._known[form] = template
        return template

    def _make_frame(self, dtype: DType, device: str, requires_grad: bool) -> _Frame | None:
        written = self._memo.by_value
        if self._memo.count < op.SHORT_MEMO or device == "meta":
            return None
        typed = dtype._storage_class is not None
        function = known.TENSOR_V2 if typed else known.TENSOR_V3
        storage_class = known.storage_class(dtype)
        try:
            head = op.get(written[function]) + op.MARK + op.MARK
            head += op.get(written["storage"]) + op.get(written[storage_class]) + op.BINUNICODE
            hooks = op.get(written[known.ORDERED_DICT]) + op.EMPTY_TUPLE + op.REDUCE
            closing = op.TUPLE
            if not typed:
                closing = op.get(written[Global("torch", dtype.name)]) + op.TUPLE
            location: tuple[bytes, ...] = (op.text(device), b"")
            if device in SHARED_LOCATIONS:
                location = (op.get(written[device]),)
        except KeyError:  # the emitter has yet to write one of these for the first time
            return None
        if requires_grad:
            check_differentiable(dtype)
        flag = op.NEWTRUE if requires_grad else op.NEWFALSE
        frame = _Frame(head, location, flag + hooks, closing)
        self._frames[dtype, device, requires_grad] = frame
        return frame


@functools.lru_cache(maxsize=256)
def _numbering(*lengths: int) -> tuple[int, int, int]:
    """For a PUT after each segment: the PUTs counting from 0, a 1 at each index, the length."""
    puts = ones = at = 0
    for number, length in enumerate(lengths):
        at += length
        puts += (number << 8 | ord(op.LONG_BINPUT)) << 8 * at
        ones += 1 << 8 * (at + 1)
        at += len(_ROOM_FOR_PUT)
    return puts, ones, at


@functools.lru_cache(maxsize=1024)
def _tuple(counts: Shape) -> bytes:
    items = b"".join(map(op.integer, counts))
    return op.MARK + items + op.TUPLE if len(counts) > 3 else items + op.SHORT_TUPLES[len(counts)]
