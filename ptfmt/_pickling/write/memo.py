"""The memo of a pickle being written: the number that each thing already written goes by."""

from __future__ import annotations

from typing import Any

from .. import opcodes as op


class Memo:
    """The `put` methods make one entry and return the opcode that says so.

    The emitter's loop and its templates use the fields directly, for speed.
    """

    def __init__(self) -> None:
        self.count = 0
        self.by_identity: dict[int, int] = {}
        self.by_value: dict[Any, int] = {}  # for what torch has only one object of
        self.storage_keys: list[int] = []  # the entry of each storage's key, in the keys' order
        self.alive: list[Any] = []  # an id is an identity only while its object lives

    def put(self) -> bytes:
        """An entry that nothing will refer to."""
        index = self.count
        self.count = index + 1
        return op.put(index)

    def put_object(self, value: Any) -> bytes:
        self.by_identity[id(value)] = index = self.count
        self.alive.append(value)
        self.count = index + 1
        return op.put(index)

    def put_value(self, value: Any) -> bytes:
        self.by_value[value] = self.count
        return self.put()

    def put_storage_key(self) -> bytes:
        self.storage_keys.append(self.count)
        return self.put()

    def alias_object(self, value: Any, written: Any) -> None:
        """From now on, `value` refers to the entry of the object written in its place."""
        self.by_identity[id(value)] = self.by_identity[id(written)]

    def alias_value(self, value: Any, index: int) -> None:
        """From now on, anything equal to `value` refers to the entry at `index`."""
        self.by_value[value] = index

    def keep_alive(self, value: Any) -> None:
        self.alive.append(value)

    def forget_objects(self) -> None:
        """Let the objects written so far be freed. One that is met again is written again."""
        self.by_identity.clear()
        self.alive.clear()

    def truncate(self, count: int) -> None:
        """Drop all but the first `count` entries."""
        self.count = count
        self.by_identity = {key: at for key, at in self.by_identity.items() if at < count}
        self.by_value = {key: at for key, at in self.by_value.items() if at < count}
        while self.storage_keys and self.storage_keys[-1] >= count:
            self.storage_keys.pop()
