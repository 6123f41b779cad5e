"""Noticing a change to a structure, which mode "r+" would never write."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._io.crc import crc32
from .._tensors.base import BaseTensor
from .children import SCALARS, children, is_container
from .survey import Survey


class Snapshot:
    """What each node of a structure held at one moment."""

    def __init__(self, survey: Survey) -> None:
        self._nodes = [*survey.containers, *survey.tensor_likes]
        self._contents = [_contents(node) for node in self._nodes]

    def is_stale(self) -> bool:
        pairs = zip(self._contents, map(_contents, self._nodes), strict=True)
        return not all(_are_same(*pair) for pair in pairs)


def _contents(node: Any) -> list[Any]:
    if isinstance(node, np.ndarray):  # one that lies in the pickle
        return [crc32(node.tobytes())]
    contents: list[Any] = []
    if isinstance(node, BaseTensor):
        # The flags are on the class until they are set. The rest are parts, scales and the like.
        fields = {"requires_grad": False, "is_parameter": False, **vars(node)}
        contents += [value for name, value in fields.items() if not name.startswith("_")]
        contents.append(node.subclass)
    if not is_container(node):
        return contents
    for edge in children(node):
        contents += [edge.key, bytes(edge.value) if type(edge.value) is bytearray else edge.value]
    return contents


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)
        for a, b in zip(old, new, strict=True)
    )
