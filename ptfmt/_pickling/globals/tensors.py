"""Builders and reducers for dense and meta tensors, and for what can wrap a tensor of any kind:
being a Parameter, being of a subclass, and having attributes."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, TypeVar

import numpy as np

from ..._dtypes import UINT8, Array, DType
from ..._errors import CorruptError, UnsupportedError
from ..._opaque import Opaque
from ..._storage.arrays import lay_out, plain_array
from ..._storage.storage import Storage
from ..._storage.view import View, check_fits, checked_view
from ..._tensors.base import BaseTensor, check_differentiable
from ..._tensors.dense import Tensor, tensor
from ..._text import quote
from ..._values import Device
from ..identity import fresh
from . import known
from .family import (
    ITEM_COST,
    Args,
    BadArguments,
    BuildContext,
    Call,
    Family,
    StorageOf,
    TensorReducer,
    expect,
)
from .known import named_by

FAMILY = Family()


_T = TypeVar("_T", bound=BaseTensor)

FLAG = (bool, int)
HOOKS = (OrderedDict, dict, type(None))  # backward hooks: always saved empty, and never used
_SIGNS = (dict, type(None))


def build_view(context: BuildContext, dtype: DType, shape: Any, stride: Any, offset: Any) -> View:
    view = checked_view(dtype, shape, stride, offset, context.limits)
    context.budget.repeat(ITEM_COST * (4 + len(view.shape)), "checking tensors")
    return view


def build_dense(
    context: BuildContext,
    storage: Storage,
    dtype: DType | None,
    geometry: Args,
    requires_grad: bool = False,
    signs: dict[Any, Any] | None = None,
) -> Tensor:
    """A tensor from (offset, shape, stride). The dtype is the storage's unless one is given."""
    dtype = dtype or storage.dtype or UINT8
    if dtype.kind == "quantized":
        raise CorruptError(f"a {dtype.name} tensor comes without its scale")
    offset, shape, stride = geometry
    view = build_view(context, dtype, shape, stride, offset)
    try:
        check_fits(view, storage.nbytes)
    except CorruptError as error:
        storage = _in_place_of_short(context, storage, view, error)
    built = Tensor(storage, view)
    if requires_grad:
        check_differentiable(dtype)
        built.requires_grad = True
    if signs:
        if not set(signs) <= {"conj", "neg"} or any(type(v) is not bool for v in signs.values()):
            raise UnsupportedError("the tensor has flags other than 'conj' and 'neg'")
        # torch looks only at which keys are present.
        built._conj, built._neg = "conj" in signs, "neg" in signs
        if built._conj and dtype.kind != "complex":
            raise CorruptError(f"a {dtype.name} tensor cannot be conjugated")
        if built._neg and dtype.kind not in ("float", "complex", "integer"):
            raise CorruptError(f"a {dtype.name} tensor cannot be negated")
    return built


def _in_place_of_short(
    context: BuildContext, storage: Storage, view: View, error: CorruptError
) -> Storage:
    """A storage that is too short for a tensor spoils the whole file, unless that is salvaged."""
    if context.lost_storage is not None:
        return context.lost_storage(view.byte_range[1], error)
    if storage.nbytes:
        raise error
    raise CorruptError(
        f"{error.cause}: it was freed before the save, as sharding and offloading do",
        advice="`ptfmt repack --salvage` keeps the other tensors",
    ) from None


@FAMILY.builds(known.TENSOR_V2)
def _build_v2(context: BuildContext, args: Args) -> Tensor:
    args = expect(args, Storage, int, object, object, FLAG, HOOKS, _SIGNS, optional=1)
    return build_dense(context, args[0], None, args[1:4], args[4], args[6])


@FAMILY.builds(known.TENSOR_V3)
def _build_v3(context: BuildContext, args: Args) -> Tensor:
    args = expect(args, Storage, int, object, object, FLAG, HOOKS, DType, _SIGNS, optional=1)
    return build_dense(context, args[0], args[6], args[1:4], args[4], args[7])


@FAMILY.builds(known.META_TENSOR)
def _build_meta(context: BuildContext, args: Args) -> Tensor:
    dtype, shape, stride, requires_grad = expect(args, DType, object, object, FLAG)
    view = build_view(context, dtype, shape, stride, 0)
    storage = Storage._without_data(view.byte_range[1], dtype, "meta")
    return Tensor(storage, view)._describe(requires_grad, False, None)


@FAMILY.builds(known.DEVICE_TENSOR, known.DEVICE_TENSOR_FROM_NUMPY, known.XLA_TENSOR)
def _build_on_device(context: BuildContext, args: Args) -> Tensor:
    data, dtype, device, requires_grad = expect(args, (Tensor, np.ndarray), DType, object, FLAG)
    if type(device) not in (str, Device):
        raise BadArguments(f"needs a device, not {quote(device)}")
    if type(data) is np.ndarray and dtype.name == "bfloat16" and data.dtype == np.float32:
        context.budget.repeat(data.nbytes, "copying arrays")
        data = data.astype(dtype.numpy)  # torch widened it to get it into numpy
    built = charged_copy(context, data) if type(data) is Tensor else tensor(data)
    if built._dtype is not dtype:
        raise UnsupportedError(f"a {dtype.name} tensor was saved as {built.torch_dtype}")
    built._host_copy_of = str(device)
    return built._describe(requires_grad, False, None)


def charged_copy(context: BuildContext, inner: _T) -> _T:
    """Wrappers change a copy: the pickle may use the inner tensor again."""
    if inner._attrs:
        context.charge_copy(inner._attrs)
    return inner._copy()


@FAMILY.builds(known.PLAIN_PARAMETER, known.PARAMETER_WITH_STATE)
def build_parameter(context: BuildContext, args: Args) -> BaseTensor:
    inner, requires_grad, _, state = expect(args, object, FLAG, HOOKS, object, optional=3)
    if not isinstance(inner, BaseTensor):
        raise BadArguments(f"needs a tensor, not {quote(inner)}")
    parameter = charged_copy(context, inner)
    parameter.requires_grad = False
    parameter._describe(requires_grad is None or requires_grad, True, None)
    if state is not None:
        set_state(context, parameter, state)
    return parameter


_IS_PARAMETER = "_is_param"  # nn.Parameter(t) keeps the class of `t`, and sets this attribute


@FAMILY.builds(known.FROM_TYPE_V1, known.FROM_TYPE_V2)
def build_from_type(context: BuildContext, args: Args) -> BaseTensor | Opaque:
    function, subclass, inner_args, state = expect(args, Opaque, Opaque, tuple, object)
    name, class_name = named_by(function), named_by(subclass)
    if name is None or class_name is None or name in (known.FROM_TYPE_V1, known.FROM_TYPE_V2):
        raise BadArguments("needs a function that makes a tensor, and a class")
    stateful = context.stateful_builder(name)
    if stateful is not None:
        built = stateful(context, inner_args, state)
    else:
        inner = context.call(function, inner_args)
        if not isinstance(inner, BaseTensor):
            if type(inner) is Opaque:  # a subclass with a rebuild function of its own
                return Opaque(known.FROM_TYPE_V2)._called("call", args)
            raise BadArguments(f"needs a function that makes a tensor, not {name}")
        built = inner
    if class_name not in (known.PARAMETER, known.TENSOR, known.JAGGED_CLASS):
        context.note_foreign(class_name)
        built._class = subclass
    if stateful is None:
        set_state(context, built, state)
    if class_name == known.PARAMETER:
        built.is_parameter = True
    if built._custom_state is not None and built._class is None:
        raise BadArguments(f"is given {quote(state)} as a plain tensor's attributes")
    has_own_class = built._class is not None or stateful is not None
    if has_own_class and (built._attrs or {}).get(_IS_PARAMETER) is True:
        built.is_parameter = True
    return built


def set_state(context: BuildContext, target: BaseTensor, state: Any) -> None:
    """Keep a tensor's state as data: None, attributes, or (attributes, slots)."""
    slotted = type(state) is tuple and len(state) == 2 and type(state[1]) is dict
    attrs, slots = state if slotted else (state, None)
    tables = [table for table in (attrs, slots) if table is not None]
    for table in tables:
        if type(table) is dict:
            context.charge_copy(table)
        if type(table) is not dict or not all(type(key) is str for key in table):
            if target.is_parameter:
                raise BadArguments(f"is given {quote(state)} as a Parameter's attributes")
            target._custom_state = state
            return
    for table in tables:
        target.attrs.update(table)
    if target._attrs and target._class is None:
        _check_properties(target, target._attrs)
    if attrs == {}:
        target._empty_state = True
    if slots is not None:
        target._slots = tuple(slots)


def _check_properties(target: BaseTensor, attrs: dict[str, Any]) -> None:
    """torch would set these on the tensor itself. bitsandbytes saves two, to no effect."""
    data = attrs.get("data")
    if type(data) is Tensor and type(target) is Tensor and _is_same_view(data, target):
        target.storage = attrs.pop("data").storage
    if attrs.get("requires_grad") is target.requires_grad:
        del attrs["requires_grad"]
    taken = known.VALUE_PROPERTIES.intersection(attrs)
    if taken:
        raise CorruptError(f"torch would take the attribute {quote(min(taken))} for its values")


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    """`pickle.dump` writes a storage anew for each tensor, and only its key stays the same."""
    is_alike = (a._view, a._conj, a._neg) == (b._view, b._conj, b._neg)
    return is_alike and a.storage._has_key_of(b.storage)


def _has_own_class(source: BaseTensor, reducer: TensorReducer) -> bool:
    return source._class is not None or reducer.state is not None


def _state_of(source: BaseTensor, reducer: TensorReducer) -> Any:
    """The inverse of `set_state`."""
    if source._custom_state is not None:
        return source._custom_state
    attrs = dict(source._attrs or {})
    if not all(type(key) is str for key in attrs):
        raise UnsupportedError("the names of a tensor's attributes must be strings")
    taken = known.TENSOR_PROPERTIES.intersection(attrs)
    if taken and source._class is None:
        raise UnsupportedError(
            f"the attribute {quote(min(taken))} is a property of torch's tensors, so torch could "
            "not load it as an attribute; give it another name"
        )
    if reducer.state is not None:
        attrs = reducer.state(source) | attrs
    if _has_own_class(source, reducer):
        if source.is_parameter:
            attrs[_IS_PARAMETER] = True
        elif attrs.get(_IS_PARAMETER) is True:
            del attrs[_IS_PARAMETER]
    slots = {name: attrs.pop(name) for name in source._slots or () if name in attrs}
    table = attrs if attrs or source._empty_state else None
    return (table, slots) if slots else table


def reduce_tensor(source: BaseTensor, reducer: TensorReducer) -> Call:
    """The call that the reducer for the tensor's kind gives, inside whatever wrappers it needs."""
    state = _state_of(source, reducer)
    if source.requires_grad:
        check_differentiable(source._dtype)
    flag_is_in_state = _has_own_class(source, reducer) and source._custom_state is None
    wrapped = source.is_parameter and not flag_is_in_state
    call = reducer.call(source, bool(source.requires_grad) and not wrapped)
    if source._class is not None or (state is not None and not wrapped):
        plain = known.JAGGED_CLASS if call.function == known.JAGGED_TENSOR else known.TENSOR
        subclass = plain if source._class is None else source._class
        call = Call(known.FROM_TYPE_V2, (call.function, subclass, call.args, state))
        state = None
    if not wrapped:
        return call
    args: Args = (call, bool(source.requires_grad), OrderedDict())
    if state is None:
        return Call(known.PLAIN_PARAMETER, args)
    return Call(known.PARAMETER_WITH_STATE, (*args, state))


@FAMILY.reduces_tensor(Tensor)
def _reduce_dense(source: Tensor, requires_grad: bool) -> Call:
    view = source._view
    if source.storage.device == "meta":
        if view.dtype.kind == "quantized":
            raise UnsupportedError("torch cannot load a meta tensor of a quantized dtype")
        return Call(known.META_TENSOR, (view.dtype, (*view.shape,), (*view.stride,), requires_grad))
    signs = {}
    if source._neg:
        signs[fresh("neg")] = True
    if source._conj:
        signs[fresh("conj")] = True
    if source._host_copy_of is None and not flag_comes_later(view.dtype, requires_grad):
        return _dense_call(source, view, requires_grad, signs)
    return _device_call(source, view, requires_grad, signs, source.device)


def flag_comes_later(dtype: DType, requires_grad: bool) -> bool:
    """Whether a second call must set `requires_grad`, as for a float8 tensor.

    torch's `_rebuild_tensor_v3` sets the flag and then the storage, which autograd forbids, so
    torch cannot load what it writes itself. The call for another device sets the flag last, and
    copies nothing when the tensor is there already.
    """
    return requires_grad and dtype._storage_class is None


def reduce_array(array: Array) -> Call:
    return dense_call(array, False)


def dense_call(dense: Tensor | Array, requires_grad: bool) -> Call:
    """The call for the values of a dense tensor or an array, with no wrappers."""
    if isinstance(dense, Tensor):
        return _reduce_dense(dense, requires_grad)
    view = lay_out(plain_array(dense))[0]
    if flag_comes_later(view.dtype, requires_grad):
        return _device_call(dense, view, requires_grad, {}, "cpu")
    return _dense_call(dense, view, requires_grad, {})


def _device_call(
    dense: Tensor | Array, view: View, requires_grad: bool, signs: dict[str, bool], device: str
) -> Call:
    on_host = _dense_call(dense, view, False, signs)
    return Call(known.DEVICE_TENSOR, (on_host, view.dtype, fresh(device), requires_grad))


def _dense_call(
    dense: Tensor | Array, view: View, requires_grad: bool, signs: dict[str, bool]
) -> Call:
    storage = StorageOf(dense, view.dtype)
    args: Args = (storage, view.offset, (*view.shape,), (*view.stride,), requires_grad)
    extra = (signs,) if signs else ()
    if view.dtype._storage_class:
        return Call(known.TENSOR_V2, (*args, OrderedDict(), *extra))
    return Call(known.TENSOR_V3, (*args, OrderedDict(), view.dtype, *extra))
