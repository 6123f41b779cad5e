"""Tensors of a subclass that keeps its data in attributes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._dtypes import DType
from .._storage.storage import device_tag
from .._storage.view import Shape, View, as_shape, contiguous_view
from .._values import Device
from .base import BaseTensor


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

    def _contents(self) -> dict[str, Any]:
        """All that it holds, under the names that a listing gives."""
        contents = dict(self._attrs or {})
        if self._custom_state is not None:
            contents["state"] = self._custom_state
        return contents

    def _data_members(self) -> Iterable[Any]:
        return *(self._attrs or {}).values(), self._custom_state
