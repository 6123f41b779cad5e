"""Changing device tags, as torch's `map_location` does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._errors import Advice, RequestError, option
from .._storage.storage import device_tag
from .._text import quote
from .._values import Device
from .base import BaseTensor, kind_of
from .dense import DEVICES_WITHOUT_STORAGE, dense_parts, storages_of
from .wrapper import WrapperTensor

_WITH_HOST_PARTS = ("nested", "jagged", "dtensor")


def storage_tag(device: str | Device) -> str:
    """The tag of a device that stored bytes can be on."""
    tag = device_tag(device)
    if tag.partition(":")[0] in ("meta", *DEVICES_WITHOUT_STORAGE):
        raise RequestError(f"{quote(tag)} has no storages", advice="give cpu or cuda:0")
    return tag


def retag(values: Iterable[Any], tag: str, *, meta: bool = False) -> None:
    """Tag the tensors and storages among `values`, in place. Meta ones stay so, unless `meta`."""
    for value in values:
        if isinstance(value, BaseTensor) and (meta or value.device != "meta"):
            _check_movable(value, tag)
            if isinstance(value, WrapperTensor):
                value._device = tag
        for part in dense_parts(value):
            part._host_copy_of = None
        for storage in storages_of(value):
            if meta or storage.device != "meta":
                storage.device = tag


def _check_movable(tensor: BaseTensor, tag: str) -> None:
    """Some kinds keep parts on the CPU wherever their values are, so only it can take them all."""
    if tag != "cpu" and kind_of(tensor) in _WITH_HOST_PARTS:
        raise RequestError(
            f"a {kind_of(tensor)} tensor records more of its device than a tag, so it cannot be "
            f"given {quote(tag)}",
            advice=Advice.naming("leave out {}, and move it with torch", option("device")),
            tensor=tensor._name,
        )
