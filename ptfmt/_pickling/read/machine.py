"""The state of an unpickling, and the loop that drives it.

The standard unpickler cannot be bounded: it has no hook for the memo, for declared lengths, for
hashing or for BUILD, and each of those can crash or stall the process. So ptfmt has its own.

The loop itself runs the few opcodes that make up most of a pickle. For each of the others,
`unpickler` has an instruction: a function from the position after its opcode to the position of
the next. For speed, both index the data and the stack without checking. `run` turns the resulting
`IndexError` into a `CorruptError`, and checks the limits that only grow between bursts of opcodes.
Each opcode is charged a flat number of steps, and a slow one adds more.
"""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._errors import CorruptError, Error
from ..._io.source import Source
from ..._limits import KiB, MiB, Steps
from ..._opaque import Global, Opaque
from ..._text import quote
from .. import opcodes
from ..globals.family import Pending
from ..globals.known import named_by
from ..identity import StringIdentities
from .context import Context
from .persistent import StorageTable

Instruction = Callable[["Machine", int], int]

_BURST = 1024
_LOOKAHEAD = 16 * _BURST  # a burst's worth of fixed-size instructions
_SMALL_PICKLE = 2 * KiB  # no run of strings is looked for before this
_OBJECT_BYTES = 64  # what an opcode costs in memory, on average, in a real checkpoint

_BINPUT, _LONG_BINPUT = opcodes.BINPUT + opcodes.LONG_BINPUT
_BINGET, _LONG_BINGET = opcodes.BINGET + opcodes.LONG_BINGET
_BININT1, _BININT2 = opcodes.BININT1 + opcodes.BININT2
_BINUNICODE, _EMPTY_DICT, _MARK = opcodes.BINUNICODE + opcodes.EMPTY_DICT + opcodes.MARK
_NUMBERS = frozenset({opcodes.BININT1, opcodes.BININT2, opcodes.BININT, opcodes.BINFLOAT})
_BARE_CALL = opcodes.EMPTY_TUPLE + opcodes.REDUCE
_TENSOR_MARKS = opcodes.MARK * 2  # for its arguments, and for its persistent id
_read_u16 = struct.Struct("<H").unpack_from
_read_u32 = struct.Struct("<I").unpack_from


class EndOfPickle(Exception):
    """Raised by STOP."""


class Skipped(NamedTuple):
    """Stands in the memo for entries that a fast path passed over."""

    fill: Callable[[list[Any], int], None]  # given the memo and an index, makes the real entry


class _Unset:
    """Stands for a memo entry that was never set."""


_UNSET = _Unset()
_STAND_INS = frozenset({Pending, Skipped, _Unset})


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
        self.position = 0  # of the next opcode, or of one that failed; set after each burst
        # These two are not yet accounted for. The steps are those that slow instructions add.
        self.opcodes = 0
        self.steps = 0
        self.references: dict[Global, Opaque] = {}
        self.ordered_dict: Opaque | None = None  # the one of those that is called most
        self.pending = 0  # how many Pending objects still wait for their BUILD
        # The fast paths for tensors, numbers and strings, and where the last is next worth a try.
        self.skip_ahead: Callable[[int], int] | None = None
        self.read_numbers: Callable[[Machine, int], int] | None = None
        self.read_strings: Callable[[Machine, int], tuple[int, int]] | None = None
        self._next_try = _SMALL_PICKLE
        self._source = data if isinstance(data, Source) else None
        self._start = start
        self.data = b"" if isinstance(data, Source) else data[start:]
        self._safe_end = len(self.data)  # reading up to here needs no call of `need`
        self.strings = StringIdentities(self.data)
        context.budget.longest_pickle = max(context.budget.longest_pickle, len(self.data))

    def run(self, instructions: Sequence[Instruction]) -> tuple[Any, int]:
        """The unpickled value, and the position just after its STOP."""
        try:
            try:
                while True:
                    self.need(self.position)
                    self._run_burst(instructions)
                    self.account()
            except EndOfPickle:
                self.account()
                self.limits.check("pickle_bytes", self.position + 1, "the pickle")
                if self.pending:
                    raise CorruptError("an object in the pickle never gets its state") from None
                return self.stack[-1], self._start + self.position + 1
        except (IndexError, struct.error) as error:
            ended = self.position + 1 >= len(self.data) and self.data[self.position :] != b"."
            cut = ended or isinstance(error, struct.error)
            failure = truncated() if cut else CorruptError("the pickle's stack runs empty")
            raise self._placed(failure) from None
        except Error as error:
            self._placed(error)
            raise
        finally:
            self.skip_ahead = None  # It refers back to this machine.

    def _run_burst(self, instructions: Sequence[Instruction]) -> None:
        """The opcodes are in order of how common they are, and the state is in local variables."""
        at, data, stack = self.position, self.data, self.stack
        memo, scattered = self.memo, self.scattered
        done = 0
        try:
            for done in range(1, _BURST + 1):  # noqa: B007
                code = data[at]
                if code == _LONG_BINPUT:
                    (index,) = _read_u32(data, at + 1)
                    if index == len(memo) and not scattered:
                        memo.append(stack[-1])
                    else:
                        self.memorize(index)
                    at += 5
                elif code == _BINGET or code == _LONG_BINGET:  # noqa: SIM109
                    if code == _BINGET:
                        index, end = data[at + 1], at + 2
                    else:
                        index, end = _read_u32(data, at + 1)[0], at + 5
                    value = memo[index] if index < len(memo) else _UNSET
                    if type(value) in _STAND_INS:
                        value = self.recall(index)
                    elif type(value) is Opaque:
                        following = data[end : end + 2]
                        if following == _BARE_CALL and value is self.ordered_dict:
                            value, end = OrderedDict(), end + 2  # A module has a dozen of these.
                            self.opcodes += 2
                        elif following == _TENSOR_MARKS and self.skip_ahead:
                            after = self.skip_ahead(at)
                            if after > at:
                                at = after
                                continue
                    stack.append(value)
                    at = end
                elif code == _BINUNICODE:
                    if at >= self._next_try and self.read_strings:
                        end, self._next_try = self.read_strings(self, at)
                        if end > at:
                            at, data = end, self.data
                            break  # That was a burst's worth.
                    (length,) = _read_u32(data, at + 1)
                    start = at + 5
                    end = start + length
                    if length <= _OBJECT_BYTES and end <= self._safe_end:
                        encoded = data[start:end]
                    else:
                        encoded, data = self.take(start, length), self.data
                    try:
                        text = encoded.decode()
                    except UnicodeDecodeError:
                        text = decode_text(encoded)
                    if len(text) == 1 or text == "latin1":
                        text = self.strings.choose(text, start)
                    stack.append(text)
                    at = end
                elif code == _BININT1:
                    stack.append(data[at + 1])
                    at += 2
                elif code == _BININT2:
                    stack.append(_read_u16(data, at + 1)[0])
                    at += 3
                elif code == _EMPTY_DICT:
                    stack.append({})
                    at += 1
                elif code == _MARK:
                    self.frames_height += len(stack) + 1
                    self.frames.append(stack)
                    stack = self.stack = []
                    at += 1
                    if data[at : at + 1] in _NUMBERS and self.read_numbers:
                        at, data = self.read_numbers(self, at), self.data
                elif code == _BINPUT:
                    if data[at + 1] == len(memo) and not scattered:
                        memo.append(stack[-1])
                    else:
                        self.memorize(data[at + 1])
                    at += 2
                else:
                    at = instructions[code](self, at + 1)
                    data, stack = self.data, self.stack
        finally:
            self.position = at
            self.opcodes += done

    def _placed(self, error: Error) -> Error:
        return error.at(tensor=self._key_in_progress(), place=f"pickle byte {self.position:,}")

    def account(self) -> None:
        budget = self.context.budget
        budget.spend("opcodes", self.opcodes, "the number of opcodes")
        budget.spend("object_bytes", _OBJECT_BYTES * self.opcodes, "the memory for objects")
        budget.work(Steps.OPCODE * self.opcodes + self.steps, "reading the pickle")
        self.opcodes = self.steps = 0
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
                    self._safe_end = size - _LOOKAHEAD
        if end > len(self.data):
            raise truncated()

    def take(self, position: int, length: int) -> bytes:
        end = position + length
        if end > self._safe_end:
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
        if end - position > getattr(self.limits, limit):
            self.limits.check(limit, (end - position) // scale, "a line of the pickle")
        return self.take(position, end - position)

    def pop_mark(self) -> list[Any]:
        """Everything above the last mark."""
        items = self.stack
        if self.frames_height + len(items) > self.limits.stack_height:
            self.check_height()
        self.stack = self.frames.pop()
        self.frames_height -= len(self.stack) + 1
        return items

    def memorize(self, index: int) -> None:
        value = self.stack[-1]
        if index == len(self.memo) and not self.scattered:
            self.memo.append(value)
            return
        self.skip_ahead = None  # It counts on entries that never change.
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
            if type(self.memo[index]) is Skipped:
                self.memo[index].fill(self.memo, index)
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


def decode_text(data: bytes) -> str:
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        raise CorruptError(f"the string {quote(data)} is not UTF-8") from None


def truncated() -> CorruptError:
    return CorruptError("the pickle ends too early: the file is cut short or damaged")
