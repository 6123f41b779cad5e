"""Builders and reducers for sparse, quantized and strided nested tensors, and for wrappers."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, TypeVar

from ..._dtypes import UINT8, DType
from ..._errors import CorruptError, UnsupportedError
from ..._opaque import Global, Opaque
from ..._storage.arrays import lay_out
from ..._storage.storage import Storage
from ..._storage.view import checked_counts
from ..._tensors.composite import PART_COST, CompositeTensor, Part
from ..._tensors.dense import Tensor, tensor
from ..._tensors.dtensor import DTensor
from ..._tensors.nested import NESTED_PARTS, NestedTensor
from ..._tensors.quantized import (
    INTEGERS,
    PACKED_BITS,
    QuantizedTensor,
    channel_parameters,
    packed_bytes,
)
from ..._tensors.sparse import COO, INDEX_NAMES, SparseTensor
from ..._tensors.wrapper import WrapperTensor
from ..._text import quote
from ..._values import Device, QScheme, Size, TensorLayout
from . import known
from .family import (
    Args,
    BadArguments,
    BuildContext,
    Call,
    Family,
    StorageOf,
    expect,
)
from .known import named_by
from .tensors import FLAG, HOOKS, build_dense, build_view, dense_call

FAMILY = Family()


_SIZES = (Size, tuple, list)
_TORCHSCRIPT_LAYOUTS = {1: COO, 2: "sparse_csr"}
_C = TypeVar("_C", bound=CompositeTensor)


def assemble(context: BuildContext, kind: type[_C], requires_grad: bool, **fields: Any) -> _C:
    """A tensor with these attributes. Its form is checked, but its parts are not read."""
    built = object.__new__(kind)
    vars(built).update(fields, _limits=context.limits)
    context.budget.repeat(PART_COST * len(built._part_names()), "checking tensors")
    built._check_form()
    return built._describe(requires_grad, False, None)


def check_for_saving(source: CompositeTensor) -> None:
    """Parts may have been changed since the tensor was made. Lazy ones are not read for this."""
    source._validate(source._budget(), read=False)


def _with_flag(part: Part, requires_grad: bool) -> Part | Call:
    """torch takes `requires_grad` for these kinds from the part that has the elements."""
    if requires_grad == (isinstance(part, Tensor) and part.requires_grad):
        return part
    return dense_call(part, requires_grad)


def _check_not_complex(source: CompositeTensor, requires_grad: bool) -> None:
    """torch rebuilds some kinds with a function that has no derivative for complex numbers."""
    if requires_grad and source._dtype.kind == "complex":
        raise UnsupportedError(
            f"torch cannot load a {source.torch_dtype} {type(source).__name__} that requires grad; "
            "set its .requires_grad to False, or its .is_parameter to True"
        )


@FAMILY.builds(known.SPARSE_TENSOR, known.SPARSE_CSR_TENSOR)
def _build_sparse(context: BuildContext, args: Args) -> SparseTensor:
    requires_grad = False
    if args and type(args[0]) is int:  # TorchScript has its own order, and numbers the layouts
        layout = _TORCHSCRIPT_LAYOUTS.get(args[0])
        dense = [Tensor] * (2 if layout == COO else 3)
        _, size, requires_grad, *parts, _ = expect(args, int, _SIZES, FLAG, *dense, HOOKS)
        data = (*parts, size)
    else:
        given, data = expect(args, TensorLayout, tuple)
        layout = given.name
    if layout not in INDEX_NAMES:
        raise BadArguments(f"is given {quote(layout or args[0])}, which is not a sparse layout")
    fields: dict[str, Any] = {"layout": layout}
    if layout == COO:
        *parts, size, flag = expect(data, Tensor, Tensor, _SIZES, (bool, type(None)), optional=1)
        if flag is None:  # fewer than two values can be neither repeated nor out of order
            flag = parts[1].shape[:1] < (2,)
        fields["is_coalesced"] = flag
    else:
        *parts, size = expect(data, Tensor, Tensor, Tensor, _SIZES)
    fields.update(zip((*INDEX_NAMES[layout], "values"), parts, strict=True))
    shape = checked_counts(size, "shape", context.limits)
    requires_grad = requires_grad or parts[-1].requires_grad
    return assemble(context, SparseTensor, requires_grad, _shape=shape, **fields)


@FAMILY.reduces_tensor(SparseTensor)
def _reduce_sparse(source: SparseTensor, requires_grad: bool) -> Call:
    check_for_saving(source)
    if source.layout != COO:
        _check_not_complex(source, requires_grad)
    data = *source._index_parts(), _with_flag(source.values, requires_grad), Size(source.shape)
    flag = (bool(source.is_coalesced),) if source.layout == COO else ()
    return Call(known.SPARSE_TENSOR, (TensorLayout(source.layout), (*data, *flag)))


@FAMILY.builds(known.QUANTIZED_TENSOR)
def _build_quantized(context: BuildContext, args: Args) -> QuantizedTensor:
    if len(args) == 8:  # Until torch 1.3, the scale and the zero point were two arguments.
        args = (*args[:4], (QScheme("per_tensor_affine"), *args[4:6]), *args[6:])
    storage, offset, shape, stride, parameters, requires_grad, _ = expect(
        args, Storage, int, object, object, tuple, FLAG, HOOKS
    )
    dtype = storage.dtype or UINT8
    if dtype.kind != "quantized":
        raise CorruptError(f"a quantized tensor cannot lie on a storage of {dtype.name}")
    fields = _quantizer(context, parameters)
    if dtype.name not in PACKED_BITS:
        stored = build_dense(context, storage, INTEGERS[dtype.name], (offset, shape, stride))
    else:
        view = build_view(context, dtype, shape, stride, offset)
        fields["_packed"] = view
        if view.size and (view.offset or not view.is_contiguous):
            raise UnsupportedError(
                f"it is a slice or transpose of a {dtype.name} tensor, whose values torch itself "
                "cannot read back; save the whole tensor"
            )
        stored = packed_bytes(storage, view)
    fields.update(stored=stored, _quantized=dtype)
    return assemble(context, QuantizedTensor, requires_grad, **fields)


def _quantizer(context: BuildContext, parameters: Args) -> dict[str, Any]:
    scheme = parameters[0].name if parameters and type(parameters[0]) is QScheme else None
    if scheme == "per_tensor_affine":
        _, scale, zero_point = expect(parameters, QScheme, (float, int), int)
        if type(scale) is int and scale.bit_length() < 64:
            scale = float(scale)
        return {"scale": scale, "zero_point": zero_point, "axis": None}
    if scheme not in ("per_channel_affine", "per_channel_affine_float_qparams"):
        raise UnsupportedError(f"{quote(scheme)} is not a quantization scheme that torch saves")
    if type(parameters[-1]) in (list, tuple) and len(parameters[-1]) == 1:
        parameters = (*parameters[:-1], *parameters[-1])  # Early TorchScript has a list of axes.
    _, *vectors, axis = expect(parameters, QScheme, (Tensor, list), (Tensor, list), int)
    for vector in vectors:
        if type(vector) is list:  # torch 1.3
            context.charge_copy(vector)
            if not {int, float}.issuperset(map(type, vector)):
                raise BadArguments("needs numbers for its scales and zero points")
    scale, zero_point = (
        part if isinstance(part, Tensor) else tensor(part)
        for part in channel_parameters(*vectors, floats=scheme.endswith("qparams"))
    )
    return {"scale": scale, "zero_point": zero_point, "axis": axis}


@FAMILY.reduces_tensor(QuantizedTensor)
def _reduce_quantized(source: QuantizedTensor, requires_grad: bool) -> Call:
    check_for_saving(source)
    stored = source.stored
    if isinstance(stored, Tensor) and (stored.device == "meta" or stored._neg):
        raise UnsupportedError("torch cannot load a quantized tensor that is meta or negated")
    view = stored._view if isinstance(stored, Tensor) else lay_out(stored)[0]
    if source._packed is not None:
        if view.offset or not view.is_contiguous:
            raise UnsupportedError("packed bytes must fill their storage; use a copy of them")
        view = source._packed
    parameters: Args = (QScheme("per_tensor_affine"), source.scale, source.zero_point)
    if source.axis is not None:  # float zero points go under the same tag
        parameters = (QScheme("per_channel_affine"), *parameters[1:], source.axis)
    geometry = StorageOf(stored, source._dtype), view.offset, (*view.shape,), (*view.stride,)
    return Call(known.QUANTIZED_TENSOR, (*geometry, parameters, requires_grad, OrderedDict()))


@FAMILY.builds(known.NESTED_TENSOR)
def _build_nested(context: BuildContext, args: Args) -> NestedTensor:
    parts = expect(args, Tensor, Tensor, Tensor, Tensor)
    fields = dict(zip(NESTED_PARTS, parts, strict=True))
    return assemble(context, NestedTensor, parts[0].requires_grad, **fields)


@FAMILY.reduces_tensor(NestedTensor)
def _reduce_nested(source: NestedTensor, requires_grad: bool) -> Call:
    check_for_saving(source)
    _check_not_complex(source, requires_grad)
    buffer = _with_flag(source.buffer, requires_grad)
    return Call(known.NESTED_TENSOR, (buffer, *source._index_parts()))


# Wrapper subclasses. Their data comes later, as their state.

_DTENSOR_CLASSES = (
    known.DTENSOR_CLASS,
    Global("torch.distributed._tensor.api", "DTensor"),  # up to torch 2.4
    Global("torch.distributed.tensor._api", "DTensor"),
)


@FAMILY.builds(known.WRAPPER_SUBCLASS)
def _build_wrapper(context: BuildContext, args: Args) -> WrapperTensor:
    subclass, dtype, shape, stride, offset, layout, device, requires_grad = expect(
        args, Opaque, DType, object, object, int, TensorLayout, Device, FLAG
    )
    name = named_by(subclass)
    if name is None:
        raise BadArguments("needs a class as argument 1")
    context.note_foreign(name)
    context.budget.repeat(2 * PART_COST, "checking tensors")
    built = object.__new__(DTensor if name in _DTENSOR_CLASSES else WrapperTensor)
    built._view = build_view(context, dtype, shape, stride, offset)
    built._class = subclass
    built._device = str(device)
    built.layout = layout.name
    built.requires_grad = bool(requires_grad)
    return built


@FAMILY.reduces_tensor(WrapperTensor, DTensor)
def _reduce_wrapper(source: WrapperTensor, requires_grad: bool) -> Call:
    if source._class is None:
        raise UnsupportedError("a wrapper has no values without its class, so needs its .subclass")
    view = source._view
    geometry = view.dtype, (*view.shape,), (*view.stride,), view.offset
    placing = TensorLayout(source.layout), Device(source.device)
    return Call(known.WRAPPER_SUBCLASS, (source._class, *geometry, *placing, requires_grad))
