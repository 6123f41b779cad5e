"""Keeping a file's dict keys and set items from stalling the tables that they go into.

Python randomizes the hashes of strings only. Of other keys a file chooses the hash, and so can
make an insertion slow in three ways: by a key that is costly to hash or compare, by many keys
with one hash, and by keys with different hashes that fill the path along which a table searches.
Each is measured, and charged to the budget, before the real table sees the keys.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ...errors import CorruptError
from ...limits import Budget
from ...text import quote

_DISTINCT_HASHES = (1 << 61) - 1  # integers nearer to zero than this hash to themselves
_PER_STEP = 1024  # the characters, or the bits of an integer, that one step compares
_SMALL_TABLE = 512  # searching all of one this size is still quick
_PLAIN = frozenset({float, bool, type(None)})


class KeyGuard:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._limits = budget.limits
        self._by_hash: dict[str, list[Any]] = {}  # as text, or this table could be crowded too
        self._collided = False
        # Each table is kept with its model, so that its id is not given to another.
        self._models: dict[int, tuple[_DictModel, Any]] = {}

    def check(self, keys: Collection[Any], into: Collection[Any] | None = None) -> None:
        """Make sure that putting `keys` into a table, by default a new dict, is quick."""
        chosen = False
        for key in keys:
            kind = type(key)
            if kind is not str or len(key) > _PER_STEP:
                chosen = chosen or kind is not str
                if kind is not int or not -_DISTINCT_HASHES < key < _DISTINCT_HASHES:
                    self._check_one(key)
        if into is None:
            into = {}
        if id(into) in self._models:
            self._models[id(into)][0].add(keys)
        elif chosen and len(keys) + len(into) > _SMALL_TABLE:
            model_class = _SetModel if isinstance(into, set) else _DictModel
            model = model_class(self._budget)
            self._models[id(into)] = model, into
            model.add([*into, *keys])

    def _check_one(self, key: Any) -> None:
        weight = self._weigh(key)
        try:
            alike = self._by_hash.setdefault(str(hash(key)), [])
        except TypeError:
            raise _not_a_key(key) from None
        self._budget.work(10 + weight * (2 + len(alike)), "comparing keys")
        try:
            if key in alike:
                return
        except (TypeError, ValueError, RecursionError):  # numpy's scalars compare oddly
            raise _not_a_key(key) from None
        alike.append(key)
        if len(alike) > 1:
            self._collided = True
            self._limits.check("key_collisions", len(alike), "the number of keys with one hash")

    def _weigh(self, key: Any) -> int:
        """The steps that one comparison can take. Hashing recurses in C, so this comes first."""
        level, nodes, depth, extra, has_sets = [key], 1, 0, 0, False
        while level:
            below: list[Any] = []
            for node in level:
                kind = type(node)
                if kind is int:
                    extra += node.bit_length() // _PER_STEP
                elif isinstance(node, (str, bytes)):
                    extra += len(node) // _PER_STEP
                elif isinstance(node, (tuple, frozenset)):
                    nodes += len(node)
                    if nodes > self._limits.key_nodes:
                        self._limits.check("key_nodes", nodes, "the number of values in one key")
                    below += node
                    has_sets |= kind is frozenset
                    extra += 1
                elif kind is range or kind is slice:
                    below += node.start, node.stop, node.step
                    extra += 4
                elif kind not in _PLAIN:
                    extra += 4  # its hash may be written in Python
            level = below
            if level:
                depth += 1
        if depth > self._limits.depth:
            self._limits.check("depth", depth, "the depth of a key")
        # Comparing two frozensets can try each member of one against each of the other.
        if has_sets and self._collided:
            return (nodes + extra) * nodes
        return nodes + extra


def _not_a_key(key: Any) -> CorruptError:
    return CorruptError(f"{quote(key)} cannot be a dict key or a set item")


class _DictModel:
    """Places keys as CPython's dict does, to learn what that costs. A real one cannot say."""

    _stretch = 1  # the slots that are tried between two jumps

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._taken = bytearray(8)
        self._hashes: list[int] = []
        self._slots: list[int] = []
        self._keys: Any = {}  # a real table, which is given only what has been paid for

    def add(self, keys: Collection[Any]) -> None:
        self._budget.work(8 * len(keys), "placing keys")
        for key in keys:
            code = hash(key)
            slot = self._first_free(code)
            if key not in self._keys:
                self._taken[slot] = True
                self._hashes.append(code)
                self._slots.append(slot)
                self._admit(key)

    def _first_free(self, code: int) -> int:
        taken, stretch, mask = self._taken, self._stretch, len(self._taken) - 1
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
            self._budget.work(3 * jumps, "placing keys")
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
    _stretch = 10

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self._keys = set()

    def hashes_by_slot(self) -> list[int]:
        order = sorted(range(len(self._slots)), key=self._slots.__getitem__)
        return [self._hashes[number] for number in order]

    def _admit(self, key: Any) -> None:
        used = len(self._hashes)
        if 5 * used >= 3 * (len(self._taken) - 1):
            self._hashes = self.hashes_by_slot()
            self._move(1 << (used * (2 if used > 50_000 else 4)).bit_length())
        self._keys.add(key)
