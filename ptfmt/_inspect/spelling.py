"""Texts that stand for plain values and dict keys, so that comparing them takes linear time."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from .._limits import Budget
from .._opaque import Opaque
from .._tensors.tensor_like import is_tensor_like
from .._trampoline import Recursion, run_recursion
from .._tree.children import SCALARS, is_container
from .._tree.walk import SKIP_COST
from .._values import DICTS

_MAX_TEXT = 200  # characters, past which a digest stands for the rest


class Speller:
    """Gives short texts that are equal only for equal values. What a tensor holds is left out."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._texts: dict[int, tuple[Any, str]] = {}  # The value is kept, so that its id is too.

    def text(self, value: Any) -> str:
        if is_container(value):
            spelt: str = run_recursion(self._spell(value))
            return spelt
        return self._scalar(value)

    def _scalar(self, value: Any) -> str:
        if is_tensor_like(value):
            return f"<{type(value).__name__}>"
        if isinstance(value, np.generic):
            if value.dtype.kind in "mM" or isinstance(value, np.void):
                value = value.dtype, value.tobytes()
            else:
                value = value.item()  # as `save` writes it
        if isinstance(value, (bytes, bytearray)) and len(value) > _MAX_TEXT:
            # This may be all of a masked array, and its repr would be several times as large.
            self._budget.repeat(len(value) // 8, "comparing the values")
            return f"{value[: _MAX_TEXT // 8]!r}...{_digest(value)}"
        if type(value) is int and value.bit_length() > 64:
            text = hex(value)  # Python refuses to write a very long one in decimal.
        elif isinstance(value, (range, slice)):
            bounds = map(self.text, (value.start, value.stop, value.step))
            text = f"{type(value).__name__}({', '.join(bounds)})"
        else:
            text = repr(value)
        if len(text) > _MAX_TEXT:
            self._budget.repeat(len(text) // 8, "comparing the values")
        return _short(text)

    def _spell(self, node: Any) -> Recursion:
        if is_tensor_like(node):
            return self._scalar(node)
        if id(node) in self._texts:
            return self._texts[id(node)][1]
        self._texts[id(node)] = node, f"<cycle {len(self._texts)}>"
        items: list[Any]
        if type(node) is Opaque:
            held = (
                node._callee,
                Opaque.args(node),
                Opaque.kwargs(node),
                Opaque.state(node),
                Opaque.list_items(node),
            )
            items = [] if node._making == "reference" else [*held, Opaque.dict_items(node)]
        elif type(node) in DICTS:
            items = list(node.items())
        else:
            items = list(node)
        self._budget.repeat(SKIP_COST * len(items), "comparing the values")
        texts = []
        for item in items:
            is_nested = type(item) not in SCALARS and is_container(item)
            texts.append((yield self._spell(item)) if is_nested else self._scalar(item))
        text = _short(_joined(node, texts))
        self._texts[id(node)] = node, text
        return text


def _joined(node: Any, texts: list[str]) -> str:
    if type(node) is Opaque:
        if not texts:
            return str(node._global)
        callee, args, *rest = texts
        return callee + args + ("" if set(rest) == {"None"} else f"<{', '.join(rest)}>")
    if type(node) is list:
        return f"[{', '.join(texts)}]"
    if type(node) is tuple:
        return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"
    return f"{'dict' if type(node) in DICTS else 'set'}({', '.join(sorted(texts))})"


def _short(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[: _MAX_TEXT // 2]}...{_digest(text.encode('utf-8', 'surrogatepass'))}"


def _digest(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
