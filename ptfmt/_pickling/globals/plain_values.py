"""Builders and reducers for values that are not tensors."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import numpy as np

from ..._dtypes import DType
from ..._errors import CorruptError, UnsupportedError
from ..._opaque import Global, Opaque
from ..._storage.storage import Storage
from ..._text import quote
from ..._values import Device, OrderedSet, QScheme, Size, TensorLayout, set_order
from ..identity import fresh
from . import known
from .family import (
    Args,
    BadArguments,
    BuildContext,
    Call,
    Family,
    expect,
    inert,
)
from .known import named_by

FAMILY = Family()


_NUMBER = (float, int)
_BOUND = (int, type(None))


@FAMILY.builds(known.ORDERED_DICT)
def _build_ordered_dict(context: BuildContext, args: Args) -> OrderedDict[Any, Any]:
    if not args:
        return OrderedDict()
    (pairs,) = expect(args, (list, tuple, dict))  # Python 2 passes the items as an argument
    context.charge_copy(pairs)
    if type(pairs) is dict:
        context.check_keys(pairs)
    elif all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
        context.check_keys([key for key, _ in pairs])
    else:
        raise BadArguments("needs a list of pairs")
    return OrderedDict(pairs)


def check_attribute_name(name: Any) -> None:
    """An OrderedDict may carry attributes, but none that would hide its methods."""
    if type(name) is not str or name.startswith("__") or hasattr(OrderedDict, name):
        raise UnsupportedError(f"an OrderedDict cannot have an attribute named {quote(name)}")


@FAMILY.builds(known.COUNTER)
def _build_counter(context: BuildContext, args: Args) -> Counter[Any]:
    counts = expect(args, dict, optional=1)[0] or {}
    context.charge_copy(counts)
    context.check_keys(counts)
    return Counter(counts)


@FAMILY.reduces(Counter)
def _reduce_counter(counts: Counter[Any]) -> Call:
    return Call(known.COUNTER, (dict(counts),))


def _set_items(context: BuildContext, args: Args) -> list[Any]:
    items = list(expect(args, (list, tuple), optional=1)[0] or ())
    if items:  # Every module has an empty set.
        context.charge_copy(items)
        context.check_keys(items, set())
    return items


@FAMILY.builds(known.SET)
def _build_set(context: BuildContext, args: Args) -> set[Any]:
    items = _set_items(context, args)
    return OrderedSet.of(items) if context.lossless else set(items)


@FAMILY.builds(known.FROZENSET)
def _build_frozenset(context: BuildContext, args: Args) -> frozenset[Any]:
    return frozenset(_set_items(context, args))


@FAMILY.reduces(set, OrderedSet, frozenset)
def _reduce_set(items: set[Any] | frozenset[Any]) -> Call:
    return Call(known.FROZENSET if type(items) is frozenset else known.SET, (set_order(items),))


def _latin1(context: BuildContext, text: str, encoding: str) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise BadArguments(f"is only ever used with latin1, not {quote(encoding)}")
    context.budget.repeat(len(text), "copying bytes")
    try:
        return text.encode("latin-1")
    except UnicodeEncodeError:
        raise BadArguments("is given text that is not latin1") from None


@FAMILY.builds(known.ENCODE)
def _build_bytes(context: BuildContext, args: Args) -> bytes:
    return _latin1(context, *expect(args, str, str))


@FAMILY.builds(known.BYTES)
def _build_empty_bytes(context: BuildContext, args: Args) -> bytes:
    expect(args)
    return b""


@FAMILY.reduces(bytes)
def _reduce_bytes(data: bytes) -> Call:
    # pickle spells b"" as bytes(), which weights_only refuses. This form serves for it too.
    return Call(known.ENCODE, (data.decode("latin-1"), "latin1"))


@FAMILY.builds(known.BYTEARRAY)
def _build_bytearray(context: BuildContext, args: Args) -> bytearray:
    if len(args) == 2:  # Python 2
        return bytearray(_latin1(context, *expect(args, str, str)))
    data = expect(args, bytes, optional=1)[0] or b""
    context.budget.repeat(len(data), "copying bytes")
    return bytearray(data)


@FAMILY.reduces(bytearray)
def _reduce_bytearray(data: bytearray) -> Call:
    return Call(known.BYTEARRAY, (bytes(data),) if data else ())


@FAMILY.builds(known.COMPLEX)
def _build_complex(context: BuildContext, args: Args) -> complex:
    real, imaginary = expect(args, _NUMBER, _NUMBER, optional=1)
    try:
        return complex(real, 0 if imaginary is None else imaginary)
    except OverflowError:
        raise BadArguments("is given a number too large for a float") from None


@FAMILY.reduces(complex)
def _reduce_complex(number: complex) -> Call:
    return Call(known.COMPLEX, (number.real, number.imag))


@FAMILY.builds(known.RANGE)
def _build_range(context: BuildContext, args: Args) -> range:
    start, stop, step = expect(args, int, int, int)
    if step == 0:
        raise BadArguments("is given a step of 0")
    return range(start, stop, step)


@FAMILY.builds(known.SLICE)
def _build_slice(context: BuildContext, args: Args) -> slice | Opaque:
    bounds = expect(args, object, object, object)
    if all(bound is None or isinstance(bound, (int, float, str, np.number)) for bound in bounds):
        return slice(*bounds)
    return inert(context, known.SLICE, args)  # nothing looks inside a slice for tensors


@FAMILY.reduces(range, slice)
def _reduce_range(value: range | slice) -> Call:
    kind = known.RANGE if type(value) is range else known.SLICE
    return Call(kind, (value.start, value.stop, value.step))


@FAMILY.reduces(type(...))
def _reduce_ellipsis(value: object) -> Global:
    return known.ELLIPSIS


@FAMILY.builds(known.SIZE)
def _build_size(context: BuildContext, args: Args) -> Size:
    sizes = expect(args, (tuple, list, Size), optional=1)[0] or ()
    context.charge_copy(sizes)
    if not all(type(size) is int for size in sizes):
        raise BadArguments("needs integers")
    return Size(sizes)


@FAMILY.reduces(Size)
def _reduce_size(size: Size) -> Call:
    return Call(known.SIZE, ((*size,),))


@FAMILY.builds(known.DEVICE)
def _build_device(context: BuildContext, args: Args) -> Device:
    try:
        return Device(*expect(args, str, _BOUND, optional=1))
    except UnsupportedError as error:
        raise CorruptError(error.cause) from None


@FAMILY.reduces(Device)
def _reduce_device(device: Device) -> Call:
    index = () if device.index is None else (device.index,)
    return Call(known.DEVICE, (fresh(device.type), *index))


_LAYOUTS = {f"torch.{name}": TensorLayout(name) for name in TensorLayout.NAMES}


@FAMILY.builds(known.GET_LAYOUT)
def _build_layout(context: BuildContext, args: Args) -> TensorLayout:
    (name,) = expect(args, str)
    if name not in _LAYOUTS:
        raise BadArguments(f"is given {quote(name)}, which is not a layout")
    return _LAYOUTS[name]


@FAMILY.reduces(TensorLayout)
def _reduce_layout(layout: TensorLayout) -> Call:
    return Call(known.GET_LAYOUT, (f"torch.{layout.name}",))


@FAMILY.reduces(DType, QScheme)
def _reduce_constant(value: DType | QScheme) -> Global:
    return Global("torch", value.name)


# The helpers through which other picklers write ordinary objects

_RECONSTRUCTOR = Global("copyreg", "_reconstructor")
_JIT = "torch.jit._pickle"


@FAMILY.builds(_RECONSTRUCTOR)
def _build_instance(context: BuildContext, args: Args) -> Any:
    """Protocols 0 and 1 have no NEWOBJ. `value` is the object as its built-in base class."""
    kind, base, value = expect(args, Opaque, Opaque, object)
    if named_by(kind) == _RECONSTRUCTOR:
        raise BadArguments("needs a class")
    if named_by(base) == Global("builtins", "object"):
        return context.call(kind, (), "new")
    if type(value) not in (dict, list):
        return context.call(kind, value if type(value) is tuple else (value,), "new")
    made = context.call(kind, (), "new")
    if type(made) is not Opaque:
        raise BadArguments(f"cannot put items into {quote(made)}")
    context.charge_copy(value)
    if type(value) is dict:
        context.check_keys(value)
        made.dict_items = dict(value)
    else:
        made.list_items = list(value)
    return made


@FAMILY.builds(*(Global(_JIT, f"build_{kind}list") for kind in ("int", "double", "bool", "tensor")))
def _build_typed_list(context: BuildContext, args: Args) -> Any:
    return expect(args, list)[0]


@FAMILY.builds(Global(_JIT, "restore_type_tag"))
def _build_tagged(context: BuildContext, args: Args) -> Any:
    return expect(args, (list, dict), str)[0]


@FAMILY.builds(Global("torch.storage", "_load_from_bytes"))
def _build_inline_storage(context: BuildContext, args: Args) -> Storage:
    """Outside `torch.save`, a storage is pickled as a whole checkpoint of itself."""
    (data,) = expect(args, bytes)
    storage = context.read_nested(data)
    if type(storage) is not Storage:
        raise BadArguments(f"should hold a storage, but holds {quote(storage)}")
    return storage
