"""Whether two descriptions say the same thing, by the rules of spec/cases.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from .description import Describer, Node

_FLOAT_FIELDS = {
    ("float", "value"),
    ("complex", "real"),
    ("complex", "imag"),
    ("quantized", "scale"),
}
_TENSORS = {"tensor", "meta", "sparse", "quantized", "nested", "wrapper", "distributed"}
_FLAGS = ("conj", "neg")
_EXPECTED, _ACTUAL = 0, 1  # the two sides, each of which has its own reference ids


class MalformedError(ValueError):
    """What a reader printed is not a description."""


class _DifferenceError(Exception):
    pass


def difference(
    expected: Node,
    actual: object,
    *,
    details: bool = True,
    strict: bool = False,
    ignore: Collection[str] = (),
) -> str | None:
    """The first place where `actual` departs from `expected`, in words, or None.

    With `details`, each one is compared if `actual` gives it and `ignore` does not name it.
    `strict` requires every detail, and the order of dict items.
    """
    try:
        comparison = _Comparison(expected, actual, strict, ignore if details else None)
        if not strict and isinstance(actual, dict) and actual["type"] == "tensors":
            comparison.listing(expected, actual["items"])
        else:
            comparison.nodes(expected, actual, "value")
    except _DifferenceError as found:
        return str(found)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise MalformedError(f"not a description ({type(error).__name__}: {error})") from None
    return None


def without_numpy(value: Any) -> Any:
    """A description with tensors and plain numbers in place of its numpy values."""
    if isinstance(value, list):
        return [without_numpy(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "numpy_scalar":
        dtype = np.dtype(value["dtype"]).newbyteorder("<")
        return Describer().describe(np.frombuffer(bytes.fromhex(value["data"]), dtype).item())
    if value.get("type") == "ndarray":
        return value | {"type": "tensor"}
    return {field: without_numpy(item) for field, item in value.items()}


class _Comparison:
    def __init__(
        self, expected: Node, actual: object, strict: bool, ignore: Collection[str] | None
    ):
        self._targets = [
            {node["id"]: node for node in _nodes(root) if "id" in node}
            for root in (expected, actual)
        ]
        self._strict, self._ignore = strict, ignore
        self._compared: set[tuple[int, int]] = set()
        self._storages: tuple[dict[object, object], dict[object, object]] = {}, {}

    def nodes(self, expected: Node, actual: Any, place: str) -> None:
        expected, actual = self._follow(expected, _EXPECTED), self._follow(actual, _ACTUAL)
        if (id(expected), id(actual)) in self._compared:
            return
        self._compared.add((id(expected), id(actual)))
        kind = expected["type"]
        if kind in ("storage", "ndarray") and actual["type"] == "tensor" and not self._strict:
            # A reader that gives plain arrays cannot tell these from tensors.
            if kind == "storage":
                return _require_same_data(expected, actual, place)
            actual = actual | {"type": kind}
        _require_equal(kind, actual["type"], f"{place} type")
        for field, value in expected.items():
            if field == "details":
                self._details(value, actual.get("details", {}), place)
            elif field in ("id", "data", "sha256"):
                continue
            elif field not in actual:
                raise _DifferenceError(f"{place}: no {field}")
            elif (kind, field) in _FLOAT_FIELDS:
                _require_equal(value, repr(float(actual[field])), f"{place} {field}")
            elif field == "entries" or (kind, field) == ("dict", "items"):
                self._pairs(value, actual[field], place)
            elif field == "items" and kind in ("set", "frozenset"):
                self._field(
                    self._sorted(value, _EXPECTED), self._sorted(actual[field], _ACTUAL), place
                )
            else:
                self._field(value, actual[field], place if field == "items" else f"{place} {field}")
        _require_same_data(expected, actual, place)

    def listing(self, root: Node, items: list[Any]) -> None:
        """Compare a flat list of named tensors with the tensors anywhere in `root`."""
        named = dict(items)
        top_level = root["items"] if root["type"] == "dict" else []
        for key, value in top_level:
            if key["type"] == "str" and self._follow(value, _EXPECTED)["type"] in _TENSORS:
                if key["value"] not in named:
                    raise _DifferenceError(f"the tensor {key['value']!a} is left out")
                self.nodes(value, named[key["value"]], f"value[{key['value']!a}]")
        # Readers name nested tensors in many ways, so each is matched to an item by value.
        found = list(_nodes(root, _TENSORS))
        unmatched = dict(enumerate(item for _, item in items))
        for node in (node for node in found if node["type"] in _TENSORS):
            index = next((i for i, item in unmatched.items() if _is_same(node, item)), None)
            if index is None:
                raise _DifferenceError(f"a {node['dtype']} {node['type']} is left out or altered")
            del unmatched[index]
        # What is left may be a tensor's second name, or an array or a storage as a tensor.
        allowed = [node for node in found if node["type"] in {*_TENSORS, "ndarray", "storage"}]
        for index, item in unmatched.items():
            if not any(_is_same(node, item) for node in allowed):
                raise _DifferenceError(f"the tensor {items[index][0]!a} is not in the file")

    def _field(self, expected: Any, actual: Any, place: str) -> None:
        if isinstance(expected, dict):
            self.nodes(expected, actual, place)
        elif isinstance(expected, list) and expected and isinstance(expected[0], dict):
            _require_equal(len(expected), len(actual), f"{place} length")
            for index, pair in enumerate(zip(expected, actual, strict=True)):
                self.nodes(*pair, f"{place}[{index}]")
        else:
            _require_equal(expected, actual, place)

    def _pairs(self, expected: list[Any], actual: list[Any], place: str) -> None:
        _require_equal(len(expected), len(actual), f"{place} length")
        if not self._strict:
            expected = sorted(expected, key=lambda pair: self._sort_key(pair[0], _EXPECTED))
            actual = sorted(actual, key=lambda pair: self._sort_key(pair[0], _ACTUAL))
        for (key, value), (actual_key, actual_value) in zip(expected, actual, strict=True):
            self.nodes(key, actual_key, f"{place} key")
            self.nodes(value, actual_value, f"{place}[{key.get('value', key['type'])!a}]")

    def _details(self, expected: Node, actual: Node, place: str) -> None:
        # These are given only when set, and were never required, so no comparison requires them.
        for name in _FLAGS:
            if self._ignore is not None and name in actual:
                _require_equal(expected.get(name, False), actual[name], f"{place} {name}")
        for name, value in expected.items():
            if name in _FLAGS or self._ignore is None or name in self._ignore:
                continue
            if name not in actual:
                if self._strict:
                    raise _DifferenceError(f"{place}: no detail {name}")
            elif name == "storage":
                # Labels are arbitrary: what counts is which tensors have the same one.
                ours, theirs = self._storages
                label = actual[name]
                if (
                    ours.setdefault(value, label) != label
                    or theirs.setdefault(label, value) != value
                ):
                    raise _DifferenceError(f"{place}: shares its storage with the wrong tensors")
            else:
                self._field(value, actual[name], f"{place} {name}")

    def _follow(self, node: Node, side: int) -> Node:
        return self._targets[side][node["to"]] if node["type"] == "ref" else node

    def _sorted(self, nodes: list[Node], side: int) -> list[Node]:
        return sorted(nodes, key=lambda node: self._sort_key(node, side))

    def _sort_key(self, node: Node, side: int) -> str:
        """Enough of a key or set member to put both sides in one order."""
        node = self._follow(node, side)
        value = repr(float(node["value"])) if node["type"] == "float" else node.get("value")
        inner = node["items"] if node["type"] == "tuple" else ()
        parts = [self._sort_key(item, side) for item in inner]
        return json.dumps([node["type"], value, node.get("data", "").lower(), parts])


def _is_same(node: Node, item: object) -> bool:
    """Storage labels mean something only beside other tensors' labels."""
    return difference(node, item, ignore={"storage"}) is None


def _nodes(root: object, leaves: Collection[str] = ()) -> Iterator[Node]:
    """Every node in a description, but for those inside a node whose type is in `leaves`."""
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if "type" in value:
                yield value
            if value.get("type") not in leaves:
                pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)


def _require_equal(expected: object, actual: object, place: str) -> None:
    # As text, because Python takes 1, 1.0 and True for equal.
    if json.dumps(expected) != json.dumps(actual):
        raise _DifferenceError(f"{place}: expected {expected!a:.80}, got {actual!a:.80}")


def _require_same_data(expected: Node, actual: Node, place: str) -> None:
    if not _has_bytes(expected):
        if _has_bytes(actual):
            raise _DifferenceError(f"{place}: has data that the file does not")
    elif "data" in expected and "data" in actual:
        wanted, got = bytes.fromhex(expected["data"]), bytes.fromhex(actual["data"])
        _require_equal(len(wanted), len(got), f"{place} bytes")
        at = next((i for i, byte in enumerate(wanted) if byte != got[i]), 0)
        _require_equal(wanted[at : at + 8].hex(), got[at : at + 8].hex(), f"{place} byte {at}")
    elif _has_bytes(actual):
        _require_equal(_digest(expected), _digest(actual), f"{place} sha256")
    else:
        raise _DifferenceError(f"{place}: no data")


def _has_bytes(node: Node) -> bool:
    return "data" in node or "sha256" in node


def _digest(node: Node) -> str:
    if "data" in node:
        return hashlib.sha256(bytes.fromhex(node["data"])).hexdigest()
    return str(node["sha256"]).lower()
