"""The real path of each value, for what must not trust a dotted name.

A name is for people. `1` and `"1"` read alike, so do `{"a.b": x}` and `{"a": {"b": x}}`, and most
tuples read as `<tuple>`. A path tells all of these apart, whatever the order of a dict.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter, deque
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from .._limits import Budget
from .._opaque import Opaque, simple_value, unwrapped
from .._tensors.base import BaseTensor
from .._tensors.tensor_like import TENSOR_LIKE, is_tensor_like
from .._trampoline import Task, run_task
from .._values import DICTS, SETS
from .children import (
    ATTRIBUTE,
    CLASS,
    INTERNAL,
    ITEM,
    KEY,
    SCALARS,
    Edge,
    child_values,
    children,
    is_container,
    is_empty,
)
from .modules import is_module
from .names import name_tensors
from .survey import Survey

VAGUE = re.compile(r"<\w+>|\.\.\.|an integer of |a value of type ")
"""What a label has in the place of a key, or of a part of one, that it cannot spell."""

_ORDINAL = re.compile(r"(?<=[\])])#\d+")  # in a path, for keys that go by their order
_ARRAY_MAKERS = ("_reconstruct", "_frombuffer", "_mareconstruct", "_mrreconstruct")
_MAX_TEXT = 200  # characters, past which a digest stands for the rest
_LEAF_COST = 128  # about the bytes that one leaf takes, besides its text
_EDGE_COST = 16


class Leaf(NamedTuple):
    """`name` is dotted, and spells out the keys that a label cannot. No two `path`s are equal."""

    name: str
    path: str
    value: Any
    keys: tuple[str, ...] = ()  # the dict keys on the way that are not strings, spelt out
    is_vague: bool = False  # whether the name that `Checkpoint` gives it leaves out some key


class Link(NamedTuple):
    """A leaf's value where the structure leads again to a part that was gone through."""

    path: str


class Instance(NamedTuple):
    """A leaf's value for the class of an object, whose fields are leaves of their own."""

    name: str


def is_pickled_array(value: Any) -> bool:
    """Whether it is a numpy array that stayed inert: masked, of objects or of long doubles."""
    if type(value) is not Opaque or value._making == "reference":
        return False
    module, qualname = value._global
    return module.startswith("numpy.") and qualname in _ARRAY_MAKERS


def items_of(value: Any) -> Collection[Any]:
    """A leaf's value, or its items if it is a list, a tuple or a set that was taken whole."""
    return value if type(value) in (list, tuple, *SETS) else [value]


def leaves(
    survey: Survey, budget: Budget, *, values: bool = False, each_once: bool = False
) -> list[Leaf]:
    """Every tensor-like, pickled array and link; and with `values`, all the plain values too.

    With `each_once`, every path to a shared container but the first ends in a link.
    """
    walk = _Walk(survey, budget, values, each_once)
    task = walk.arrive(Leaf("", "", survey.root), len(survey.containers))
    if task is not None:
        run_task(task)
    return walk.found


def unsaid(found: list[Leaf], survey: Survey, budget: Budget) -> dict[str, Leaf]:
    """The leaves whose listed names do not say where they are, such as `<tuple>` and `w#2`.

    Each is vague, unless its order is all that there is to say, as of tensors that are keys.
    """
    tensors = [leaf for leaf in found if is_tensor_like(leaf.value)]
    repeats = Counter(leaf.name for leaf in tensors)
    places = {
        (leaf.name, _ORDINAL.sub("", leaf.path)) for leaf in tensors if repeats[leaf.name] > 1
    }
    meanings = Counter(name for name, _ in places)
    waiting: dict[int, deque[Leaf]] = {}
    plain = set()
    for leaf in tensors:
        if leaf.is_vague or repeats[leaf.name] > 1:
            is_vague = leaf.is_vague or meanings[leaf.name] > 1
            waiting.setdefault(id(leaf.value), deque()).append(leaf._replace(is_vague=is_vague))
        else:
            plain.add((leaf.name, id(leaf.value)))
    if not waiting:
        return {}
    return {
        name: waiting[id(value)].popleft()
        for name, value in name_tensors(survey, budget, TENSOR_LIKE).items()
        if waiting.get(id(value)) and (name, id(value)) not in plain
    }


class _Walk:
    def __init__(self, survey: Survey, budget: Budget, values: bool, each_once: bool) -> None:
        self.found: list[Leaf] = []
        self._survey = survey
        self._budget = budget
        self._values = values
        self._each_once = each_once
        self._speller = Speller(budget)
        self._with_data = _with_data(survey)
        self._first: dict[int, str] = {}  # by id, the path at which a container was first entered
        self._once: set[int] = set()  # containers that are not entered a second time
        self._links = 0

    def arrive(self, leaf: Leaf, rank: int) -> Task | None:
        """Note a value whose owner has `rank`. Gives the task that goes through it, if any."""
        value = leaf.value
        has_data = id(value) in self._with_data
        if is_tensor_like(value) or is_pickled_array(value):
            self._add(leaf)
            if id(value) not in self._survey.with_tensors and not isinstance(value, BaseTensor):
                return None
        elif not has_data and (_is_whole(value) or not is_container(value)):
            if self._values:
                self._add_whole(leaf)
            return None
        if not is_container(value) or not (has_data or self._values):
            return None
        # An edge that closes a cycle leads to a container that is not ranked lower.
        if id(value) in self._once or self._survey.rank.get(id(value), -1) >= rank:
            if not is_tensor_like(value):
                self._links += 1
                self._add(leaf._replace(value=Link(self._first.get(id(value), "?"))))
            return None
        return self._enter(leaf, has_data)

    def _enter(self, owner: Leaf, has_data: bool) -> Task:
        node, links = owner.value, self._links
        self._first.setdefault(id(node), owner.path)
        inside = node
        if type(node) is Opaque:
            if self._values and not is_pickled_array(node):
                self._add(owner._replace(value=Instance(self._speller.text(node._callee))))
            if not has_data and isinstance(node._wrapped(), (dict, list)):
                inside = node._wrapped()  # a config, without the machinery around its values
        prefix = owner.name + "." if owner.path else ""
        rank = self._survey.rank.get(id(node), 0)
        steps: dict[str, int] = {}
        for edge in children(inside):
            self._budget.repeat(_EDGE_COST, "naming the values")
            value = edge.value
            is_data = is_tensor_like(value) or id(value) in self._with_data
            if edge.kind is KEY and not is_data:
                continue
            # Keys that are equal only to themselves, such as tensors, go by their order.
            step = self._step(edge)
            count = steps[step] = steps.get(step, 0) + 1
            if not is_data:
                if not self._values or _is_machinery(edge):
                    continue
                value = unwrapped(value)
            label = edge.label
            is_vague = _is_vague(edge.key, label)
            if is_vague:
                label = self._speller.text(edge.key)
            path = owner.path + (step if count == 1 else f"{step}#{count}")
            keys = owner.keys
            if edge.kind is ITEM and not isinstance(edge.key, str):
                keys += (step,)
            leaf = Leaf(prefix + label, path, value, keys, is_vague or owner.is_vague)
            self._budget.repeat(len(path), "naming the values")
            if not is_data and edge.kind is ATTRIBUTE and edge.key == "_metadata":
                self._add(leaf)  # the versions of a state_dict's modules count as one value
            elif (task := self.arrive(leaf, rank)) is not None:
                yield task
        # Objects such as callbacks all point at each other, so going in again would never end.
        is_tangled = id(node) in self._survey.with_tensors or self._links > links
        if self._each_once or (type(node) is Opaque and is_tangled and not is_module(node)):
            self._once.add(id(node))

    def _step(self, edge: Edge) -> str:
        """An object's fields read as items, so that it meets the dict that it is reduced to."""
        text = self._speller.text(edge.key)
        if edge.kind in (KEY, INTERNAL, CLASS):
            return f".{edge.kind.name.lower()}({text})"
        return f"[{text}]"

    def _add_whole(self, leaf: Leaf) -> None:
        """A list's items are looked at under each of its names, so a shared one pays for them."""
        items = items_of(leaf.value)
        if len(items) > 1:
            if id(items) in self._first:
                self._budget.repeat(_EDGE_COST * len(items), "naming the values")
            self._first.setdefault(id(items), leaf.path)
        self._add(leaf)

    def _add(self, leaf: Leaf) -> None:
        self._budget.repeat(_LEAF_COST + len(leaf.name), "naming the values")
        self.found.append(leaf)


def _with_data(survey: Survey) -> set[int]:
    """The ids of the containers with a tensor-like or a pickled array at or below them."""
    arrays = {id(node) for node in survey.containers if is_pickled_array(node)}
    found = survey.with_tensors | arrays
    if arrays:
        for node in survey.containers:
            if id(node) not in survey.flat and not found.isdisjoint(map(id, child_values(node)[0])):
                found.add(id(node))
    return found


def _is_whole(value: Any) -> bool:
    """Whether a container reads best as one value: a path, an enum, a set or a list of numbers."""
    if type(value) is Opaque:
        return simple_value(value) is not value
    if type(value) in DICTS:
        return not value and not getattr(value, "__dict__", None)
    if type(value) in (list, tuple):
        return not any(map(is_container, value))
    return type(value) in SETS


def _is_vague(key: Any, label: str) -> bool:
    """A tensor as a key has no more to say than its label, since it is a leaf of its own."""
    return not (isinstance(key, str) or is_tensor_like(key)) and bool(VAGUE.search(label))


def _is_machinery(edge: Edge) -> bool:
    return edge.kind is CLASS or (edge.kind is INTERNAL and is_empty(edge.value))


class Speller:
    """Gives short texts that are equal only for equal values. What a tensor holds is left out."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._texts: dict[int, tuple[Any, str]] = {}  # The value is kept, so that its id is too.

    def text(self, value: Any) -> str:
        if is_container(value):
            spelt: str = run_task(self._spell(value))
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

    def _spell(self, node: Any) -> Task:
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
        self._budget.repeat(_EDGE_COST * len(items), "comparing the values")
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
