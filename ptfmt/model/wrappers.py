"""Tensors of a subclass that keeps its data in attributes, DTensor among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import CorruptError
from ..text import escape, quote
from .base import BaseTensor
from .dtypes import DType
from .opaque import Opaque
from .storage import device_tag
from .values import Device
from .view import Shape, View, as_shape, contiguous_view


class WrapperTensor(BaseTensor):
    """A wrapper subclass, such as torchao's: a dtype and shape, with no data of its own.

    Its data is in `attrs`, and only the class named by `subclass` knows what values that makes.
    """

    _ADVICE = "only its class can compute its values, from the tensors in its .attrs"

    layout = "strided"
    _view: View
    _device: str

    def __init__(
        self,
        subclass: str,
        shape: Any,
        dtype: object,
        *,
        device: str | Device = "cpu",
        requires_grad: bool = False,
        parameter: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self._view = contiguous_view(DType(dtype), as_shape(shape))
        self._device = device_tag(device)
        self.subclass = subclass
        self._describe(requires_grad, parameter, attrs)

    @property
    def shape(self) -> Shape:
        return self._view.shape

    @property
    def _dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return self._device


class Placement(NamedTuple):
    """How a DTensor is spread along one dimension of its device mesh."""

    kind: str  # "shard", "replicate", "partial", or the name of another class
    dim: int | None = None  # of the tensor, for a shard
    reduce_op: str | None = None  # for a partial

    def __str__(self) -> str:
        detail = self.reduce_op if self.dim is None else self.dim
        return self.kind if detail is None else f"{self.kind}:{detail}"


_PLACEMENT_KINDS = {
    "Shard": "shard",
    "_StridedShard": "strided_shard",
    "Replicate": "replicate",
    "Partial": "partial",
    "_Partial": "partial",
}


class DTensor(WrapperTensor):
    """One process's part of a distributed tensor. `shape` is the whole's, `local` is the part."""

    _ADVICE = (
        "the file has only one process's part of it, which is .local; to save the whole, "
        "use full_tensor() or torch.distributed.checkpoint"
    )

    @property
    def local(self) -> Any:
        """The part that the saving process held."""
        with self._named_in_errors():
            if "_local_tensor" not in self.attrs:
                raise CorruptError("this DTensor has no local tensor")
        return self.attrs["_local_tensor"]

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One for each dimension of the device mesh."""
        placements = _fields(self.attrs.get("_spec")).get("placements")
        with self._named_in_errors():
            if type(placements) not in (tuple, list):
                raise CorruptError("this DTensor has no placements")
            return tuple(map(_placement, placements))

    def _details(self) -> list[str]:
        try:
            spread = " ".join(map(str, self.placements[:8]))
            return [f"local {quote(getattr(self.local, 'shape', None))}", escape(spread)]
        except CorruptError:
            return ["incomplete"]


def _fields(value: Any) -> Any:
    return value._fields() if type(value) is Opaque else {}


def _placement(value: Any) -> Placement:
    if type(value) is not Opaque:
        raise CorruptError(f"{quote(value)} is not a placement")
    dim, reduce_op = (value._fields().get(name) for name in ("dim", "reduce_op"))
    return Placement(
        _PLACEMENT_KINDS.get(value._global.qualname, value.name),
        dim if type(dim) is int and dim.bit_length() < 64 else None,
        reduce_op if type(reduce_op) is str else None,
    )
