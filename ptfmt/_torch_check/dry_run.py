"""A dry run of torch's restricted unpickler.

ptfmt's own unpickler takes much that torch's refuses, and refuses some that it takes, so it cannot
answer for torch. This one follows torch's rules on stand-ins, and notes each global and opcode.
Where torch would stop for good, it drops the stack and only lists what the rest names.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from .._limits import Steps
from .._opaque import Global as Name
from .._pickling.globals.known import python_3_name
from . import release_rules
from .calls import Calls, members
from .findings import Fault, Findings
from .standins import DictLike, Global, Instance, Tensor, is_hashable, make_tuple

PersistentLoad = Callable[[tuple[Any, ...]], object]

_OPCODES_PER_CHARGE = 1024
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_RANDOM = "numpy.random._pickle."
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE"}


class Unfollowed:
    """The result of a pickle that could not be followed to its end."""


def dry_run(file: IO[bytes], findings: Findings, persistent_load: PersistentLoad) -> object:
    """Run one pickle, from where `file` stands."""
    machine = _Machine(findings, persistent_load)
    lister = _Lister(findings)
    following = True
    for name, argument in _instructions(file, findings):
        lister.step(name, argument)
        following = following and name in release_rules.RULE_FOR
        try:
            if following:
                machine.step(name, argument)
        except (Fault, IndexError, KeyError, UnicodeError) as error:
            missing = Fault("opcode", name, "what it works on is missing or malformed")
            findings.faults.append(error if isinstance(error, Fault) else missing)
            following = False
    return machine.result if following else Unfollowed()


def _instructions(file: IO[bytes], findings: Findings) -> Iterator[tuple[str, Any]]:
    name, start, uncharged = "", file.tell(), 0
    while name != "STOP":
        code = file.read(1)
        if not code:
            raise Fault("opcode", "STOP", "the pickle ends without it")
        if code not in release_rules.OPCODES:
            raise Fault("opcode", f"byte 0x{code.hex()}", "it is no opcode")
        name, operand = release_rules.OPCODES[code].name, release_rules.OPCODES[code].arg
        try:
            if name in ("GLOBAL", "INST"):
                argument: Any = [file.readline()[:-1].decode() for _ in ("module", "name")]
            elif name in ("STRING", "UNICODE", "PERSID"):
                argument = file.readline()  # Decoding these can warn, and torch never does it.
            else:
                argument = operand.reader(file) if operand else None
        except ValueError:
            raise Fault("opcode", name, "its operand is cut short or malformed") from None
        uncharged += 1
        if uncharged == _OPCODES_PER_CHARGE or name == "STOP":
            findings.budget.spend("opcodes", uncharged, "the number of opcodes")
            findings.budget.work(Steps.CHECKED_OPCODE * uncharged, "following the pickle")
            uncharged = 0
        yield name, argument
    findings.budget.limits.check("pickle_bytes", file.tell() - start, "the pickle")


class _Lister:
    """Notes every opcode and global. It follows just enough to see what STACK_GLOBAL is given."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._last_two: tuple[object, object] = None, None
        self._memo: dict[int, object] = {}

    def step(self, name: str, argument: Any) -> None:
        self._findings.need("opcode", name)
        if name in release_rules.LONG_INTEGERS:
            nbytes = (~argument if argument < 0 else argument).bit_length() // 8 + 1
            self._findings.integer_bytes = max(self._findings.integer_bytes, nbytes)
        module, last = self._last_two
        if name in ("GLOBAL", "INST"):
            self._findings.need_global(python_3_name(*argument), Name(*argument))
        elif name == "STACK_GLOBAL" and isinstance(module, str) and isinstance(last, str):
            self._findings.need_global(Name(module, last))
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            self._memo[len(self._memo) if argument is None else argument] = last
        elif name != "FRAME":
            pushed = self._memo.get(argument) if "BINGET" in name else argument
            self._last_two = (last, pushed)


class _Machine:
    def __init__(self, findings: Findings, persistent_load: PersistentLoad) -> None:
        self._findings, self._persistent_load = findings, persistent_load
        self._calls = Calls(findings)
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, object] = {}
        self.result: object = None

    def step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "SHORT_BINSTRING":
                stack.append(argument.encode("latin-1").decode())
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append(DictLike())
            case "EMPTY_SET":
                stack.append(Instance("builtins.set"))
            case "GLOBAL":
                stack.append(Global(str(python_3_name(*argument))))
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._pop_to_mark() if name == "TUPLE" else self._pop(int(name[-1]))
                self._stack.append(make_tuple(items))
            case "APPEND" | "APPENDS":
                self._extend(self._pop(1) if name == "APPEND" else self._pop_to_mark(), name)
            case "SETITEM" | "SETITEMS":
                self._update(self._pop(2) if name == "SETITEM" else self._pop_to_mark(), name)
            case "REDUCE" | "NEWOBJ":
                callee, args = self._pop(2)
                args = members(args)
                if not isinstance(callee, Global) or args is None:
                    raise Fault("opcode", name, "torch calls only globals, on tuples")
                stack.append(self._calls.call(callee, args))
            case "BUILD":
                self._build(stack.pop(), stack[-1])
            case "BINPERSID":
                identifier = stack.pop()
                if not isinstance(identifier, tuple) or identifier[:1] != ("storage",):
                    raise Fault("opcode", name, "torch takes only the ids of storages")
                stack.append(self._persistent_load(identifier))
            case "STOP":
                self.result = stack.pop()

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _extend(self, items: list[Any], opcode: str) -> None:
        target = self._stack[-1]
        if isinstance(target, list):
            target.extend(items)
        elif isinstance(target, Instance) and target.name == "collections.deque":
            self._findings.need("value", release_rules.DEQUE)
        elif isinstance(target, Instance):
            self._findings.need("value", release_rules.LIST_SUBCLASS)
        else:
            raise Fault("opcode", opcode, "its target is not a list")

    def _update(self, items: list[Any], opcode: str) -> None:
        target, keys = self._stack[-1], items[::2]
        if len(items) % 2 or not all(map(is_hashable, keys)):
            raise Fault("opcode", opcode, "a key lacks its value, or cannot be hashed")
        if isinstance(target, DictLike):
            for key, value in zip(keys, items[1::2], strict=True):
                target.set(key, value)
        elif isinstance(target, Instance):
            self._findings.need("value", release_rules.DICT_SUBCLASS)
        else:
            raise Fault("opcode", opcode, "its target is not a dict")

    def _build(self, state: object, target: object) -> None:
        if isinstance(target, Instance):
            if target.name == release_rules.RANGE_CLASS and isinstance(state, list):
                self._findings.need("value", release_rules.LIST_RANGE)
            elif unnamed := _unnamed_class(target):
                self._findings.need_global(unnamed)
        elif isinstance(target, DictLike) and target.name != "builtins.dict":
            if not isinstance(state, DictLike):
                raise Fault("opcode", "BUILD", "the attributes of a dict are not a dict")
        elif not isinstance(target, Tensor) or not isinstance(state, tuple):
            raise Fault("opcode", "BUILD", "its target takes no such state")


def _unnamed_class(made: Instance) -> Name | None:
    """BUILD needs an object's own class allowed, and for some of numpy's no GLOBAL names that."""
    first = made.args[0] if made.args else None
    if made.name == "numpy.dtype":
        return _numpy_dtype_class(first)
    if made.name == f"{_RANDOM}__randomstate_ctor":
        return Name("numpy.random.mtrand", "RandomState")
    if made.name == f"{_RANDOM}__generator_ctor":
        return Name("numpy.random._generator", "Generator")
    if made.name == f"{_RANDOM}__bit_generator_ctor" and isinstance(first, str):  # before numpy 2
        return Name("numpy.random", first)
    return None


def _numpy_dtype_class(code: object) -> Name:
    found = re.fullmatch(r"([biufc]\d\d?)|([OSUVMm])\d{0,9}", code) if type(code) is str else None
    try:
        cls = type(np.dtype(found[1] or found[2])) if found else np.dtype
    except TypeError:
        cls = np.dtype
    return Name(cls.__module__, cls.__name__)
