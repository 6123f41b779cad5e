"""The state of an unpickling, and the loop that drives it. `unpickler` has the opcodes.

The standard unpickler cannot be bounded: it has no hook for the memo, for declared lengths, for
hashing or for BUILD, and each of those can crash or stall the process. So ptfmt has its own.

An instruction is a function from the position after its opcode to the position of the next.
For speed, instructions index the data and the stack without checking. The loop turns the
resulting `IndexError` into a `CorruptError`, and checks the limits that only grow between
bursts of instructions. Each opcode is charged a flat number of steps, and a slow one adds more.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import CorruptError, Error
from ...files.source import Source
from ...limits import KiB, MiB, Steps
from ...opaque import Global, Opaque
from ..globals.family import Pending
from ..globals.known import named_by
from ..identity import StringIdentities
from .context import Context
from .persistent import StorageTable

Instruction = Callable[["Machine", int], int]

_BURST = 1024
_LOOKAHEAD = 16 * _BURST  # a burst's worth of fixed-size instructions
_OBJECT_BYTES = 64  # what an opcode costs in memory, on average, in a real checkpoint
_UNSET = object()


class Stop(Exception):
    """Raised by STOP, with the position after it."""


class Skipped:
    """Stands in the memo for entries that a fast path passed over."""

    def fill(self, memo: list[Any]) -> None:
        """Put the real entries wherever this still stands."""
        raise NotImplementedError


class Machine:
    """One pickle being read, from bytes or from a source in which its length is unknown."""

    def __init__(
        self, data: bytes | Source, start: int, context: Context, storages: StorageTable | None
    ) -> None:
        self.context = context
        self.limits = context.limits
        self.storages = storages
        self.stack: list[Any] = []
        self.frames: list[list[Any]] = []  # the stacks that marks have put aside
        self.frames_height = 0  # their total height
        self.memo: list[Any] = []
        # Indices out of sequence. The keys are strings, whose hashes a file cannot choose.
        self.scattered: dict[str, Any] = {}
        self.protocol = 0
        self.steps = 0  # of slow instructions, not yet accounted for
        self.references: dict[Global, Opaque] = {}
        self.pending = 0  # how many Pending objects still wait for their BUILD
        self.skip_ahead: Callable[[int], int] | None = None
        self._source = data if isinstance(data, Source) else None
        self._start = start
        self.data = b"" if isinstance(data, Source) else data[start:]
        self.strings = StringIdentities(self.data)
        context.budget.longest_pickle = max(context.budget.longest_pickle, len(self.data))

    def run(self, instructions: Sequence[Instruction]) -> tuple[Any, int]:
        """The unpickled value, and the position just after its STOP."""
        position = done = 0
        try:
            try:
                while True:
                    self.need(position)
                    for done in range(1, _BURST + 1):  # noqa: B007
                        position = instructions[self.data[position]](self, position + 1)
                    self.account(done)
            except Stop:
                self.account(done)
                self.limits.check("pickle_bytes", position + 1, "the pickle")
                if self.pending:
                    raise CorruptError("an object in the pickle never gets its state") from None
                return self.stack[-1], self._start + position + 1
        except (IndexError, struct.error) as error:
            ended = position + 1 >= len(self.data) and self.data[position:] != b"."
            cut = ended or isinstance(error, struct.error)
            failure = truncated() if cut else CorruptError("the pickle's stack runs empty")
            raise self._placed(failure, position) from None
        except Error as error:
            self._placed(error, position)
            raise
        finally:
            self.skip_ahead = None  # it refers back to this machine

    def _placed(self, error: Error, position: int) -> Error:
        return error.at(tensor=self._key_in_progress(), place=f"pickle byte {position:,}")

    def account(self, opcodes: int) -> None:
        budget = self.context.budget
        budget.spend("opcodes", opcodes, "the number of opcodes")
        budget.spend("object_bytes", _OBJECT_BYTES * opcodes, "the memory for objects")
        budget.work(Steps.OPCODE * opcodes + self.steps, "reading the pickle")
        self.steps = 0
        self.limits.check("memo_entries", self.memo_size(), "the memo")
        self.check_height()

    def check_height(self) -> None:
        height = self.frames_height + len(self.stack)
        if height > self.limits.stack_height:
            self.limits.check("stack_height", height, "the pickle's stack")

    def need(self, end: int) -> None:
        """Have the data up to `end` at hand, and a burst's worth more if there is that much."""
        if self._source is not None and end + _LOOKAHEAD > len(self.data):
            available = self._source.size - self._start
            if end <= available:
                self.limits.check("pickle_bytes", end, "the pickle")
                # Tensor data may follow the pickle, so steps are small while copying is cheap.
                held = len(self.data)
                step = held
                if held < 8 * MiB:
                    step = max(held // 8, _LOOKAHEAD + 4 * KiB)
                size = min(max(end + _LOOKAHEAD, held + step), available)
                if size > held:
                    self.data += self._source.read(self._start + held, size - held)
        if end > len(self.data):
            raise truncated()

    def take(self, position: int, length: int) -> bytes:
        end = position + length
        if end + _LOOKAHEAD > len(self.data):
            self.need(end)
        if length > _OBJECT_BYTES:
            self.context.budget.spend("object_bytes", length, "the memory for objects")
        return self.data[position:end]

    def line(self, position: int, limit: str = "pickle_bytes", scale: int = 1) -> bytes:
        """The bytes before the next newline: at most `scale` times the limit called `limit`."""
        self.steps += Steps.LINE
        searched = position
        while (end := self.data.find(b"\n", searched)) < 0:
            searched = max(len(self.data), position)
            self.limits.check(limit, (searched - position) // scale, "a line of the pickle")
            self.need(searched + 1)
        self.limits.check(limit, (end - position) // scale, "a line of the pickle")
        return self.take(position, end - position)

    def pop_mark(self) -> list[Any]:
        """Everything above the last mark."""
        self.check_height()
        items, self.stack = self.stack, self.frames.pop()
        self.frames_height -= len(self.stack) + 1
        return items

    def memorize(self, index: int) -> None:
        value = self.stack[-1]
        if index == len(self.memo) and not self.scattered:
            self.memo.append(value)
            return
        self.skip_ahead = None  # it counts on entries that never change
        if index < len(self.memo):
            self.memo[index] = value
        elif index == 1 and not self.memo and not self.scattered:  # Python 2 counts from 1
            self.memo += (_UNSET, value)
        else:
            self.scattered[str(index)] = value
            self.steps += Steps.SCATTERED_PUT

    def memo_size(self) -> int:
        size = len(self.memo) + len(self.scattered)
        if self.memo and self.memo[0] is _UNSET:
            return size - 1
        return size

    def recall(self, index: int) -> Any:
        if index < len(self.memo):
            if isinstance(self.memo[index], Skipped):
                self.memo[index].fill(self.memo)
            value = self.memo[index]
        else:
            value = self.scattered.get(str(index), _UNSET)
        if value is _UNSET:
            raise CorruptError(f"the pickle refers to memo entry {index:,}, which is not set")
        if type(value) is Pending:
            if value.finish is not None:
                raise CorruptError("the pickle uses an object before giving it its state")
            return value.value
        return value

    def _key_in_progress(self) -> str | None:
        """A guess at the name of the tensor being built: the keys that stand before the dicts
        that are being filled, and before a rebuild function."""
        keys = []
        for frame in [*self.frames[-64:], self.stack]:
            top = frame[-4:]
            for key, value in zip(top, top[1:], strict=False):  # noqa: RUF007
                name = named_by(value)
                if type(key) is str and name and name.qualname.startswith("_rebuild"):
                    keys.append(key)
        if keys:
            ends = (frame[-2:] for frame in self.frames[-64:] if len(frame) > 1)
            outer = [key for key, last in ends if type(key) is str and isinstance(last, dict)]
            keys = outer + keys
        return ".".join(key[:200] for key in keys) or None


def truncated() -> CorruptError:
    return CorruptError("the pickle ends too early: the file is cut short or damaged")
