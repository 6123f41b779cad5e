"""The restricted unpickler: `unpickle`, and the instructions for the opcodes of protocols 0 to 5.

Opcodes that change an object accept only the exact containers that a pickle builds, and state is
kept as data. A global is an inert reference, and calling one goes through `Context.call`.
"""

from __future__ import annotations

import codecs
import re
from collections import OrderedDict
from collections.abc import Callable
from struct import Struct
from typing import Any

from ..._errors import CorruptError, UnsupportedError
from ..._io.source import Source
from ..._limits import KiB, Steps
from ..._opaque import Global, Making, Opaque
from ..._text import quote
from ..._values import DICTS
from .. import opcodes
from ..globals.family import BadArguments, Pending
from ..globals.known import (
    CONSTANTS,
    FROZENSET,
    HARMLESS,
    ORDERED_DICT,
    STORAGE_CLASSES,
    python_3_name,
)
from ..globals.plain_values import check_attribute_name
from ..globals.registry import builder_for
from . import shortcuts
from .context import Context
from .machine import EndOfPickle, Instruction, Machine, decode_text
from .persistent import StorageTable

_U8, _I32, _U32, _U64 = (Struct(f"<{code}") for code in "BiIQ")
_DIGITS_PER_BYTE = 3  # 2.41, rounded up
_FEW_TENSORS = 1 * KiB  # of pickle; torch writes no run of tensors in less
_FEW_ITEMS = 8  # these are set faster one by one
_SET_BYTES = 216  # an empty set is by far the largest object that one byte can ask for


def unpickle(
    data: bytes | Source,
    context: Context,
    storages: StorageTable | None = None,
    *,
    start: int = 0,
    fast: bool = True,
) -> tuple[Any, int]:
    """The value of the pickle at `start`, and the position after it.

    `fast=False` leaves everything to the instructions, which is how tests check the fast path.
    """
    machine = Machine(data, start, context, storages)
    if fast:
        may_have_runs = isinstance(data, bytes) and len(data) > _FEW_TENSORS
        add_fast_paths(machine, storages if may_have_runs else None)
    return machine.run(INSTRUCTIONS)


def add_fast_paths(machine: Machine, storages: StorageTable | None) -> None:
    machine.read_numbers = shortcuts.read_numbers
    machine.read_strings = shortcuts.StringRuns().read
    if storages is not None:
        from .tensor_runs import TensorRuns  # A tiny file is read before this could be imported.

        machine.skip_ahead = TensorRuns(machine, storages).skip


def _unknown(machine: Machine, at: int) -> int:
    raise CorruptError(f"0x{machine.data[at - 1]:02x} is not a pickle opcode")


INSTRUCTIONS: list[Instruction] = [_unknown] * 256


def _opcode(*codes: bytes) -> Callable[[Instruction], Instruction]:
    def register(instruction: Instruction) -> Instruction:
        for code in codes:
            INSTRUCTIONS[ord(code)] = instruction
        return instruction

    return register


# The stack and the memo


@_opcode(b"\x80")
def _proto(machine: Machine, at: int) -> int:
    machine.protocol = machine.data[at]
    if machine.protocol > 5:
        raise UnsupportedError(f"pickle protocol {machine.protocol} is newer than ptfmt")
    return at + 1


@_opcode(b"\x95")
def _frame(machine: Machine, at: int) -> int:
    machine.need(at + 8 + _U64.unpack_from(machine.data, at)[0])
    return at + 8


@_opcode(b".")
def _stop(machine: Machine, at: int) -> int:
    raise EndOfPickle


@_opcode(b"0")
def _pop(machine: Machine, at: int) -> int:
    if machine.stack:
        machine.stack.pop()
    else:
        machine.pop_mark()
    return at


@_opcode(b"1")
def _pop_mark(machine: Machine, at: int) -> int:
    machine.pop_mark()
    return at


@_opcode(b"2")
def _dup(machine: Machine, at: int) -> int:
    if type(machine.stack[-1]) is Pending:
        raise CorruptError("the pickle uses an object before giving it its state")
    machine.stack.append(machine.stack[-1])
    return at


@_opcode(b"\x94")
def _memoize(machine: Machine, at: int) -> int:
    machine.memorize(machine.memo_size())
    return at


@_opcode(b"p", b"g")
def _put_or_get(machine: Machine, at: int) -> int:
    line = machine.line(at, "name_bytes")
    if not line.isdigit() or len(line) > 20:
        raise CorruptError(f"{quote(line)} is not a memo index")
    if machine.data[at - 1] == ord("p"):
        machine.memorize(int(line))
    else:
        machine.stack.append(machine.recall(int(line)))
    return at + len(line) + 1


# Numbers, strings and bytes


def _constant(value: Any) -> Instruction:
    def push(machine: Machine, at: int) -> int:
        machine.stack.append(value)
        return at

    return push


def _fixed(form: Struct) -> Instruction:
    unpack, size = form.unpack_from, form.size

    def push(machine: Machine, at: int) -> int:
        machine.stack += unpack(machine.data, at)
        return at + size

    return push


def _counted(form: Struct, convert: Callable[[Machine, bytes], Any]) -> Instruction:
    unpack, size = form.unpack_from, form.size

    def push(machine: Machine, at: int) -> int:
        length: int = unpack(machine.data, at)[0]
        machine.stack.append(convert(machine, machine.take(at + size, length)))
        return at + size + length

    return push


def _in_a_line(convert: Callable[[Machine, bytes], Any], *limit: Any) -> Instruction:
    def push(machine: Machine, at: int) -> int:
        line = machine.line(at, *limit)
        try:
            machine.stack.append(convert(machine, line))
        except ValueError:
            raise CorruptError(f"{quote(line)} is not a valid number or string") from None
        return at + len(line) + 1

    return push


def _binary_int(machine: Machine, data: bytes) -> int:
    machine.limits.check("integer_bytes", len(data), "an integer")
    return int.from_bytes(data, "little", signed=True)


def _decimal_int(machine: Machine, line: bytes) -> int:
    if line in (b"00", b"01"):  # how protocols 0 and 1 write False and True
        return line == b"01"
    return int(line.removesuffix(b"L"), 0)


def _text(machine: Machine, data: bytes) -> str:
    return decode_text(data)


def _python2_string(machine: Machine, data: bytes) -> str | bytes:
    """Text where it can be, as in torch. Otherwise it was binary data, and stays so."""
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data


def _quoted_string(machine: Machine, line: bytes) -> str | bytes:
    machine.steps += Steps.QUOTED_STRING
    quoted = len(line) >= 2 and line[0] == line[-1] and line[0] in b"'\""
    # Python would only warn about an unknown escape.
    if not quoted or b"\\" in re.sub(rb"\\(?:[\\'\"abfnrtvx]|[0-3][0-7]{2})", b"", line[1:-1]):
        raise ValueError
    return _python2_string(machine, codecs.decode(line[1:-1], "unicode_escape").encode("latin-1"))


for _code, _instruction in {
    b"N": _constant(None),
    b"\x88": _constant(True),
    b"\x89": _constant(False),
    b")": _constant(()),
    b"J": _fixed(_I32),
    b"G": _fixed(Struct(">d")),
    b"\x8a": _counted(_U8, _binary_int),
    b"\x8b": _counted(_U32, _binary_int),
    b"\x8c": _counted(_U8, _text),
    b"\x8d": _counted(_U64, _text),
    b"U": _counted(_U8, _python2_string),
    b"T": _counted(_U32, _python2_string),
    b"C": _counted(_U8, lambda _, data: data),
    b"B": _counted(_U32, lambda _, data: data),
    b"\x8e": _counted(_U64, lambda _, data: data),
    b"\x96": _counted(_U64, lambda _, data: bytearray(data)),
    b"I": _in_a_line(_decimal_int, "integer_bytes", _DIGITS_PER_BYTE),
    b"L": _in_a_line(_decimal_int, "integer_bytes", _DIGITS_PER_BYTE),
    b"F": _in_a_line(lambda _, line: float(line), "name_bytes"),
    b"S": _in_a_line(_quoted_string),
    b"V": _in_a_line(lambda _, line: line.decode("raw-unicode-escape")),
}.items():
    INSTRUCTIONS[ord(_code)] = _instruction


# Containers


def _short_tuple(length: int) -> Instruction:
    def pack(machine: Machine, at: int) -> int:
        stack = machine.stack
        if len(stack) < length:
            raise IndexError
        stack[-length:] = (tuple(stack[-length:]),)
        machine.steps += Steps.SHORT_TUPLE
        return at

    return pack


for _length in (1, 2, 3):
    INSTRUCTIONS[ord(opcodes.SHORT_TUPLES[_length])] = _short_tuple(_length)


@_opcode(b"t")
def _tuple(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    machine.stack.append(tuple(items))
    return at


@_opcode(b"]")
def _empty_list(machine: Machine, at: int) -> int:
    machine.stack.append([])
    return at


@_opcode(b"l")
def _list(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    machine.stack.append(items)
    return at


@_opcode(b"d")
def _dict(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    machine.stack.append({})
    _set_items(machine, items)
    return at


@_opcode(b"\x8f")
def _empty_set(machine: Machine, at: int) -> int:
    machine.context.budget.spend("object_bytes", _SET_BYTES, "the memory for objects")
    machine.steps += Steps.NEW_SET
    machine.stack.append(set())
    return at


@_opcode(b"\x91")
def _frozenset(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    machine.steps += Steps.SET_ITEMS
    machine.context.check_keys(items, set())
    machine.context.list_foreign(FROZENSET)
    machine.stack.append(frozenset(items))
    return at


@_opcode(b"\x90")
def _additems(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    if not isinstance(machine.stack[-1], set):
        raise _wrong_target("adds set items to", machine.stack[-1])
    machine.steps += Steps.SET_ITEMS
    machine.context.check_keys(items, machine.stack[-1])
    machine.stack[-1].update(items)
    return at


@_opcode(b"a", b"e")
def _append(machine: Machine, at: int) -> int:
    items = [machine.stack.pop()] if machine.data[at - 1] == ord("a") else machine.pop_mark()
    target = machine.stack[-1]
    if _is_object(target):
        target = vars(target).setdefault("list_items", [])
    if type(target) is not list:
        raise _wrong_target("appends to", target)
    target += items
    return at


@_opcode(b"s")
def _setitem(machine: Machine, at: int) -> int:
    value = machine.stack.pop()
    _set_items(machine, [machine.stack.pop(), value])
    return at


@_opcode(b"u")
def _setitems(machine: Machine, at: int) -> int:
    _set_items(machine, machine.pop_mark())
    return at


def _set_items(machine: Machine, items: list[Any]) -> None:
    target = machine.stack[-1]
    if type(target) not in DICTS:
        if not _is_object(target):
            raise _wrong_target("sets items of", target)
        target = vars(target).setdefault("dict_items", {})
    if len(items) % 2:
        raise CorruptError("the pickle has a key without a value")
    machine.steps += Steps.DICT_ITEMS
    keys = items[::2]
    machine.context.check_keys(keys, target)
    if len(keys) > _FEW_ITEMS and type(target) is dict:
        target.update(zip(keys, items[1::2], strict=True))
        return
    remaining = iter(items)
    for key in remaining:
        target[key] = next(remaining)


def _is_object(value: Any) -> bool:
    return type(value) is Opaque and value._making != "reference"


def _wrong_target(action: str, target: Any) -> CorruptError:
    return CorruptError(f"the pickle {action} {quote(target)}")


# Globals, calls and state


def _reference(machine: Machine, module: Any, qualname: Any) -> Any:
    if type(module) is not str or type(qualname) is not str:
        raise CorruptError("the name of a global is not a string")
    machine.steps += Steps.GLOBAL
    machine.limits.check("name_bytes", len(module) + len(qualname), "the name of a global")
    name = python_3_name(module, qualname) if machine.protocol < 3 else Global(module, qualname)
    if name in HARMLESS:
        machine.context.list_foreign(name)
    if name in CONSTANTS:
        return CONSTANTS[name]
    if name not in machine.references:
        if name not in STORAGE_CLASSES and not builder_for(name):
            machine.context.note_foreign(name)
        machine.references[name] = Opaque(name)
        if name == ORDERED_DICT:
            machine.ordered_dict = machine.references[name]
    return machine.references[name]


def _read_reference(machine: Machine, at: int) -> tuple[Any, int]:
    module = machine.line(at, "name_bytes")
    qualname = machine.line(at + len(module) + 1, "name_bytes")
    reference = _reference(machine, decode_text(module), decode_text(qualname))
    return reference, at + len(module) + len(qualname) + 2


@_opcode(b"c")
def _global(machine: Machine, at: int) -> int:
    reference, at = _read_reference(machine, at)
    machine.stack.append(reference)
    return at


@_opcode(b"\x93")
def _stack_global(machine: Machine, at: int) -> int:
    stack = machine.stack
    stack[-2:] = (_reference(machine, stack[-2], stack[-1]),)
    return at


def _call(machine: Machine, callee: Any, args: Any, making: Making) -> Any:
    result = machine.context.call(callee, args, making)
    machine.steps += Steps.INERT_CALL if type(result) is Opaque else Steps.BUILDER
    if type(result) is Pending:
        machine.pending += 1
    return result


@_opcode(b"R")
def _reduce(machine: Machine, at: int) -> int:
    stack = machine.stack
    stack[-2:] = (_call(machine, stack[-2], stack[-1], "call"),)
    return at


@_opcode(b"\x81")
def _newobj(machine: Machine, at: int) -> int:
    stack = machine.stack
    stack[-2:] = (_call(machine, stack[-2], stack[-1], "new"),)
    return at


@_opcode(b"\x92")
def _newobj_ex(machine: Machine, at: int) -> int:
    stack, kwargs = machine.stack, machine.stack[-1]
    result = _call(machine, stack[-3], stack[-2], "new")
    if type(kwargs) is not dict or (kwargs and type(result) is not Opaque):
        raise CorruptError(f"{stack[-3].name} cannot take {quote(kwargs)} as keywords")
    if kwargs:
        Opaque.kwargs.set(result, kwargs)
    stack[-3:] = (result,)
    return at


@_opcode(b"i")
def _inst(machine: Machine, at: int) -> int:
    callee, at = _read_reference(machine, at)
    args = tuple(machine.pop_mark())
    machine.stack.append(_call(machine, callee, args, "call" if args else "new"))
    return at


@_opcode(b"o")
def _obj(machine: Machine, at: int) -> int:
    items = machine.pop_mark()
    callee, args = items[0], tuple(items[1:])
    machine.stack.append(_call(machine, callee, args, "call" if args else "new"))
    return at


@_opcode(b"b")
def _build(machine: Machine, at: int) -> int:
    state = machine.stack.pop()
    target = machine.stack[-1]
    if type(target) is Pending and target.finish is not None:
        machine.steps += Steps.BUILDER_STATE
        try:
            machine.stack[-1] = target.value = target.finish(state)
        except BadArguments as error:
            raise CorruptError(f"an object's state {error}") from None
        target.finish = None
        machine.pending -= 1
    elif _is_object(target):
        if target._has_state:
            _check_restated(machine, vars(target)["state"], state)
        vars(target).update(state=state, _has_state=True)
    elif type(target) is OrderedDict and type(state) is dict:
        if vars(target):
            _check_restated(machine, vars(target), state)
        machine.context.charge_copy(state)
        for name in state:
            check_attribute_name(name)
        vars(target).update(state)
    else:
        raise _wrong_target("sets the state of", target)
    return at


def _check_restated(machine: Machine, earlier: Any, later: Any) -> None:
    """dill gives an object its state twice if the object's own arguments lead back to it.

    The later state stands. A class may merge the two instead, so that must come to the same.
    """
    if later is earlier or not isinstance(earlier, dict):
        return
    machine.context.charge_copy(earlier)
    machine.context.check_keys(earlier)
    if not (isinstance(later, dict) and earlier.keys() <= later.keys()):
        raise CorruptError("the pickle sets the state of an object twice, and the two disagree")


def _load_persistent(machine: Machine, identity: Any) -> Any:
    if machine.storages is None:
        raise CorruptError(
            "this pickle refers to storages, but nothing here holds them. If it is the data.pkl "
            "of an unzipped checkpoint, open the whole folder that it came in"
        )
    machine.steps += Steps.PERSISTENT_ID
    return machine.storages.load(identity)


@_opcode(b"Q")
def _binpersid(machine: Machine, at: int) -> int:
    machine.stack[-1] = _load_persistent(machine, machine.stack[-1])
    return at


@_opcode(b"P")
def _persid(machine: Machine, at: int) -> int:
    line = machine.line(at)
    machine.stack.append(_load_persistent(machine, decode_text(line)))
    return at + len(line) + 1


@_opcode(b"\x82", b"\x83", b"\x84")
def _extension(machine: Machine, at: int) -> int:
    raise UnsupportedError("the pickle uses an extension code, which only its writer can resolve")


@_opcode(b"\x97", b"\x98")
def _out_of_band(machine: Machine, at: int) -> int:
    raise UnsupportedError("the pickle uses out-of-band buffers, which are not in the file")
