"""The builder and reducer for wrapper subclasses. Their data comes later, as their state."""

from __future__ import annotations

from ...dtypes import DType
from ...errors import UnsupportedError
from ...opaque import Global, Opaque
from ...tensors.composite import PART_COST
from ...tensors.dtensor import DTensor
from ...tensors.wrapper import WrapperTensor
from ...values import Device, TensorLayout
from ..read.context import BadArguments, Context, expect
from . import known
from .known import Call, builds, named_by, reduces_tensor
from .tensors import FLAG, Args, build_view

_DTENSOR_CLASSES = (
    known.DTENSOR_CLASS,
    Global("torch.distributed._tensor.api", "DTensor"),  # up to torch 2.4
    Global("torch.distributed.tensor._api", "DTensor"),
)


@builds(known.WRAPPER_SUBCLASS)
def _build_wrapper(context: Context, args: Args) -> WrapperTensor:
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
    built._class, built._device, built.layout = subclass, str(device), layout.name
    built.requires_grad = bool(requires_grad)
    return built


@reduces_tensor(WrapperTensor, DTensor)
def _reduce_wrapper(source: WrapperTensor, requires_grad: bool) -> Call:
    if source._class is None:
        raise UnsupportedError("a wrapper has no values without its class, so needs its .subclass")
    view = source._view
    geometry = view.dtype, (*view.shape,), (*view.stride,), view.offset
    placing = TensorLayout(source.layout), Device(source.device)
    return Call(known.WRAPPER_SUBCLASS, (source._class, *geometry, *placing, requires_grad))
