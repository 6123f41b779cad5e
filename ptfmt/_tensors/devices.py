"""Changing device tags, as torch's `map_location` does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._errors import RequestError
from .._storage.storage import device_tag
from .._text import quote
from .._values import Device
from .dense import DEVICES_WITHOUT_STORAGE, dense_parts, storages_of
from .wrapper import WrapperTensor


def storage_tag(device: str | Device) -> str:
    """The tag of a device that stored bytes can be on."""
    tag = device_tag(device)
    if tag.partition(":")[0] in ("meta", *DEVICES_WITHOUT_STORAGE):
        raise RequestError(f"{quote(tag)} has no storages", advice="give cpu or cuda:0")
    return tag


def retag(values: Iterable[Any], tag: str) -> None:
    """Tag the tensors and storages among `values`, in place. Meta ones have no data to move."""
    for value in values:
        if isinstance(value, WrapperTensor) and value.device != "meta":
            value._device = tag
        for part in dense_parts(value):
            part._host_copy_of = None
        for storage in storages_of(value):
            if storage.device != "meta":
                storage.device = tag
