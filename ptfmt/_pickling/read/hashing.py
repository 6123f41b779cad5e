"""Keeping a file's dict keys and set items from stalling the tables that they go into.

Python randomizes the hashes of strings only. Of other keys a file chooses the hash, and so can
make an insertion slow in three ways: by a key that is costly to hash or compare, by many keys
with one hash, and by keys with different hashes that fill the path along which a table searches.
Each is measured, and charged to the budget, before the real table sees the keys.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ..._errors import CorruptError
from ..._limits import Budget, Steps
from ..._text import quote
from ..._trampoline import Recursion, run_recursion

_DISTINCT_HASHES = (1 << 61) - 1  # integers nearer to zero than this hash to themselves
_SHORT = Steps.CHARACTERS_IN_ONE
_SMALL_TABLE = 512  # searching all of one this size is still quick
_FEW_ALIKE = 8  # and so is comparing a number with this many others
_PLAIN = frozenset({float, bool, type(None)})
_NESTING = (tuple, frozenset)


class _Weight(NamedTuple):
    """The size of a key, with a shared part counted each time, as hashing would visit it."""

    nodes: int
    depth: int
    extra_steps: int  # for the values that are slow to hash or compare
    has_sets: bool


class KeyGuard:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._limits = budget.limits
        self._by_hash: dict[str, list[Any]] = {}  # as text, or this table could be crowded too
        self._most_alike = 1
        # These two go by id. Each entry holds its object, so that the id is not given to another.
        self._models: dict[int, tuple[_DictModel, Any]] = {}
        self._weights: dict[int, tuple[_Weight, Any]] = {}

    def check(self, keys: Collection[Any], into: Collection[Any] | None = None) -> None:
        """Make sure that putting `keys` into a table, by default a new dict, is quick."""
        chosen = False
        for key in keys:
            kind = type(key)
            if kind is not str or len(key) > _SHORT:
                chosen = chosen or kind is not str
                is_distinct = kind is int and -_DISTINCT_HASHES < key < _DISTINCT_HASHES
                if not is_distinct or self._most_alike > _FEW_ALIKE:
                    self._check_one(key)
        if into is None:
            into = {}
        if id(into) in self._models:
            self._models[id(into)][0].add(keys)
        elif (
            chosen
            and len(keys) + len(into) > _SMALL_TABLE
            and not _are_consecutive_indices(keys, into)
        ):
            model_class = _SetModel if isinstance(into, set) else _DictModel
            model = model_class(self._budget)
            self._models[id(into)] = model, into
            model.add([*into, *keys])

    def _check_one(self, key: Any) -> None:
        # Hashing recurses in C, so the key is weighed first.
        nodes, _, extra_steps, has_sets = self._weigh(key)
        steps = 1 + nodes // Steps.ITEMS_IN_ONE + extra_steps
        self._budget.work(Steps.KEY + steps, "comparing keys")
        try:
            alike = self._by_hash.setdefault(str(hash(key)), [])
        except TypeError:
            raise _not_a_key(key) from None
        if not alike:
            alike.append(key)
            return
        if has_sets:  # Each member of one frozenset is searched for in the other.
            steps *= nodes if self._most_alike > 1 else 1 + nodes // _SMALL_TABLE
        elif len(alike) == 1 and alike[0] is key:  # It is shared, and has been paid for.
            return
        self._budget.work(steps * len(alike), "comparing keys")
        try:
            if key in alike:
                return
        except (TypeError, ValueError, RecursionError):  # numpy's scalars compare oddly
            raise _not_a_key(key) from None
        alike.append(key)
        self._most_alike = max(self._most_alike, len(alike))
        self._limits.check("key_collisions", len(alike), "the number of keys with one hash")

    def _weigh(self, key: Any) -> _Weight:
        if not isinstance(key, _NESTING):
            return _Weight(1, 0, _extra_steps(key), False)
        if id(key) not in self._weights:
            run_recursion(self._weigh_parts(key, 1))
        return self._weights[id(key)][0]

    def _weigh_parts(self, part: Collection[Any], level: int) -> Recursion:
        """Note the weight of a tuple or a frozenset, and of those in it. Each is visited once."""
        limits = self._limits
        if level > limits.depth:
            limits.check("depth", level, "the depth of a key")
        self._budget.work(Steps.KEY_PART + len(part), "comparing keys")
        nodes, depth, extra_steps, has_sets = 1, 0, 0, type(part) is frozenset
        for item in part:
            if isinstance(item, _NESTING):
                if id(item) not in self._weights:
                    yield self._weigh_parts(item, level + 1)
                inner = self._weights[id(item)][0]
                nodes += inner.nodes
                depth = max(depth, inner.depth)
                extra_steps += 1 + inner.extra_steps
                has_sets |= inner.has_sets
            else:
                nodes += 1
                extra_steps += _extra_steps(item)
        if nodes > limits.key_nodes or depth >= limits.depth:
            limits.check("key_nodes", nodes, "the number of values in one key")
            limits.check("depth", depth + 1, "the depth of a key")
        self._weights[id(part)] = _Weight(nodes, depth + 1, extra_steps, has_sets), part


def _are_consecutive_indices(keys: Collection[Any], into: Collection[Any]) -> bool:
    """Whether each key is its own place in a dict, as an optimizer's are. Those never crowd."""
    if isinstance(into, set) or set(map(type, keys)) != {int}:
        return False
    return list(keys) == list(range(len(into), len(into) + len(keys)))


def _extra_steps(value: Any) -> int:
    """What hashing or comparing a value takes beyond the usual. It is no tuple or frozenset."""
    kind = type(value)
    if kind is int:
        steps: int = value.bit_length() // _SHORT
        return steps
    if kind in _PLAIN:
        return 0
    if isinstance(value, (str, bytes)):
        return len(value) // _SHORT
    if kind is range or kind is slice:
        return Steps.SLOW_HASH + sum(map(_extra_steps, (value.start, value.stop, value.step)))
    return Steps.SLOW_HASH


def _not_a_key(key: Any) -> CorruptError:
    return CorruptError(f"{quote(key)} cannot be a dict key or a set item")


class _DictModel:
    """Places keys as CPython's dict does, to learn what that costs. A real one cannot say."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._taken = bytearray(8)
        self._hashes: list[int] = []
        self._slots: list[int] = []
        self._keys: Any = {}  # a real table, which is given only what has been paid for

    def add(self, keys: Collection[Any]) -> None:
        self._budget.work(Steps.PLACED_KEY * len(keys), "placing keys")
        for key in keys:
            code = hash(key)
            slot = self._first_free(code)
            if key not in self._keys:
                self._taken[slot] = True
                self._hashes.append(code)
                self._slots.append(slot)
                self._admit(key)

    def _first_free(self, code: int) -> int:
        taken, mask = self._taken, len(self._taken) - 1
        slot = code & mask
        if not taken[slot]:
            return slot
        perturb, jumps = code % (1 << 64), 0
        while taken[slot]:
            perturb >>= 5
            slot = (5 * slot + perturb + 1) & mask
            jumps += 1
        if jumps > 2:
            self._budget.work(Steps.DICT_JUMP * jumps, "placing keys")
        return slot

    def _admit(self, key: Any) -> None:
        if len(self._hashes) > 2 * len(self._taken) // 3:
            self._move(2 * len(self._taken))
        self._keys[key] = None

    def _move(self, size: int) -> None:
        self._taken = bytearray(size)
        for number, code in enumerate(self._hashes):
            slot = self._slots[number] = self._first_free(code)
            self._taken[slot] = True


class _SetModel(_DictModel):
    _STRETCH = 10  # the slots that are tried between two jumps

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._keys = set()

    def hashes_by_slot(self) -> list[int]:
        order = sorted(range(len(self._slots)), key=self._slots.__getitem__)
        return [self._hashes[number] for number in order]

    def _first_free(self, code: int) -> int:
        taken, stretch, mask = self._taken, self._STRETCH, len(self._taken) - 1
        start = code & mask
        if not taken[start]:
            return start
        perturb, jumps = code % (1 << 64), 0
        last = len(taken) - stretch  # a stretch that would pass the end is not tried
        while (slot := taken.find(0, start, start + (stretch if start <= last else 1))) < 0:
            perturb >>= 5
            start = (5 * start + perturb + 1) & mask
            jumps += 1
        if jumps > 2:
            self._budget.work(Steps.SET_JUMP * jumps, "placing keys")
        return slot

    def _admit(self, key: Any) -> None:
        used = len(self._hashes)
        if 5 * used >= 3 * (len(self._taken) - 1):
            self._hashes = self.hashes_by_slot()
            self._move(1 << (used * (2 if used > 50_000 else 4)).bit_length())
        self._keys.add(key)
