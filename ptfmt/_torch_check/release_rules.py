"""The one table of what each torch release takes under `weights_only=True`."""

from __future__ import annotations

import pickletools
import re
from typing import NamedTuple

from .._errors import UnsupportedError
from .._pickling.globals import known
from .._text import quote
from .._values import QScheme

Release = tuple[int, int]

# The table was taken from these. Any other release is held to be like the last one before it.
RELEASES = ("1.13", "2.1", "2.4", "2.6", "2.7", "2.9", "2.13", "2.14", "2.16")
REFERENCE = "2.13"

# What a file can need besides globals and opcodes.
STREAM = "the legacy stream format"
TAR = "the tar format"
TORCHSCRIPT = "a TorchScript archive"
SAFETENSORS = "the safetensors format"
MISNAMED = "a checkpoint whose name ends in .safetensors"
NEEDLESS_ZIP64 = "a zip64 offset in a file that is too small to need one"
FLAGS = "a conj or neg flag"
SPARSE = "today's form of sparse tensor"
LIST_RANGE = "a mark_dynamic range saved as a list"
NO_RANGE = "a jagged tensor whose cached lengths have no range"
LIST_SUBCLASS = "items added to an object that is not a plain list"
DEQUE = "items added to a deque"
DICT_SUBCLASS = "items set in an object that is not a plain dict"
BAD_BYTEORDER = "a byteorder that is neither little nor big"
BAD_RECORD_SIZE = "a storage record of the wrong size"
BAD_QUANTIZED = "a quantized tensor whose parts do not fit"
BAD_SPARSE = "sparse indices that are out of range or out of order"

LONG_INTEGERS = ("LONG4", "LONG", "INT")
"""The opcodes that can hold a longer integer than torch takes."""

JAGGED_CLASS = str(known.JAGGED_CLASS)
JAGGED_FUNCTION = str(known.JAGGED_TENSOR)
RANGE_CLASS = str(known.DIM_RANGE)

STORAGE_CLASSES = {str(name): dtype for name, dtype in known.STORAGE_CLASSES.items() if dtype}
TENSOR_CLASSES = [str(name) for name in known.TENSOR_CLASSES]


def _names(module: str, names: str) -> list[str]:
    return [f"{module}.{name}" for name in names.split()]


_OPCODES = """
    PROTO STOP MARK GLOBAL REDUCE NEWOBJ BUILD BINPERSID NONE NEWTRUE NEWFALSE BININT BININT1
    BININT2 LONG1 BINUNICODE SHORT_BINSTRING EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST
    APPEND APPENDS EMPTY_DICT SETITEM SETITEMS EMPTY_SET BINPUT LONG_BINPUT BINGET LONG_BINGET
"""
_EXCEPTIONS = """
    ArithmeticError AssertionError AttributeError BaseException BaseExceptionGroup BlockingIOError
    BrokenPipeError BufferError BytesWarning ChildProcessError ConnectionAbortedError
    ConnectionError ConnectionRefusedError ConnectionResetError DeprecationWarning EOFError
    EncodingWarning Exception ExceptionGroup FileExistsError FileNotFoundError FloatingPointError
    FutureWarning GeneratorExit ImportError ImportWarning IndentationError IndexError
    InterruptedError IsADirectoryError KeyError KeyboardInterrupt LookupError MemoryError
    ModuleNotFoundError NameError NotADirectoryError NotImplementedError OSError OverflowError
    PendingDeprecationWarning PermissionError ProcessLookupError RecursionError ReferenceError
    ResourceWarning RuntimeError RuntimeWarning StopAsyncIteration StopIteration SyntaxError
    SyntaxWarning SystemError SystemExit TabError TimeoutError TypeError UnboundLocalError
    UnicodeDecodeError UnicodeEncodeError UnicodeError UnicodeTranslateError UnicodeWarning
    UserWarning ValueError Warning ZeroDivisionError
"""
_DTENSOR = "torch.distributed.tensor"


class Safe(NamedTuple):
    """From `first`, and before `end`, torch takes these once `module` has been imported."""

    first: str
    end: str | None
    needs: list[str]
    module: str | None = None


RULES = [
    Safe("1.13", None, _OPCODES.split()),
    Safe("1.13", None, [*STORAGE_CLASSES, *TENSOR_CLASSES, "collections.OrderedDict"]),
    Safe("1.13", None, _names("torch", "Size Tensor nn.parameter.Parameter")),
    Safe("1.13", None, _names("torch", "storage.TypedStorage storage.UntypedStorage")),
    Safe("1.13", None, _names("torch", "float64 float32 float16 int64 int32 int16 int8")),
    Safe("1.13", None, _names("torch", "complex128 complex64 complex32 serialization._get_layout")),
    Safe("1.13", None, _names("torch._utils", "_rebuild_tensor _rebuild_tensor_v2")),
    Safe("1.13", None, _names("torch._utils", "_rebuild_parameter _rebuild_sparse_tensor")),
    Safe("1.13", None, ["torch._utils._rebuild_meta_tensor_no_storage"]),
    Safe("1.13", "2.1", ["torch._utils._rebuild_sparse_csr_tensor", BAD_BYTEORDER]),
    Safe("1.13", "2.6", [TAR, TORCHSCRIPT]),
    Safe("1.13", "2.13", [DICT_SUBCLASS, BAD_RECORD_SIZE, BAD_QUANTIZED, MISNAMED]),
    Safe("1.13", "2.16", [STREAM]),
    Safe("2.1", None, ["BINFLOAT", "torch._tensor._rebuild_from_type_v2", FLAGS, SPARSE]),
    Safe("2.4", None, ["collections.Counter", "torch.device"]),
    Safe("2.4", None, _names("torch", "bfloat16 bool uint8 bits8 bits16 bits1x8 bits2x4 bits4x2")),
    Safe("2.4", None, _names("torch", "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz")),
    Safe("2.4", None, _names("torch", "qint8 quint8 qint32 quint4x2 quint2x4")),
    Safe("2.4", None, [f"torch.{name}" for name in QScheme.NAMES]),
    Safe("2.4", None, _names("torch._utils", "_rebuild_tensor_v3 _rebuild_parameter_with_state")),
    Safe("2.4", None, _names("torch._utils", "_rebuild_qtensor _rebuild_wrapper_subclass")),
    Safe("2.4", "2.16", ["torch._utils._rebuild_nested_tensor"]),
    Safe("2.6", None, [NEEDLESS_ZIP64]),
    Safe("2.6", None, ["_codecs.encode", *_names("builtins", "bytearray complex set")]),
    Safe("2.6", None, _names("torch", "uint16 uint32 uint64")),
    Safe("2.6", None, ["torch._utils._rebuild_device_tensor_from_cpu_tensor"]),
    Safe("2.6", None, ["torch._utils._rebuild_device_tensor_from_numpy"]),
    Safe("2.6", "2.16", [JAGGED_CLASS, JAGGED_FUNCTION]),
    Safe("2.6", None, [RANGE_CLASS], "torch._dynamo"),
    Safe(
        "2.6", None, [f"{_DTENSOR}.DTensor", "torch.distributed.device_mesh.DeviceMesh"], _DTENSOR
    ),
    Safe("2.6", None, _names(f"{_DTENSOR}._dtensor_spec", "DTensorSpec TensorMeta"), _DTENSOR),
    Safe("2.6", None, _names(f"{_DTENSOR}.placement_types", "Partial Replicate Shard"), _DTENSOR),
    Safe("2.7", None, ["torch.float8_e8m0fnu"]),
    Safe("2.7", None, [f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)]),
    Safe("2.9", None, ["torch.float4_e2m1fn_x2"]),
    Safe("2.9", "2.14", [BAD_SPARSE]),
    Safe("2.13", None, [LIST_RANGE, SAFETENSORS]),
    Safe("2.13", None, _names("torch.distributed._mesh_layout", "_FlatLayout _MeshLayout")),
    Safe("2.13", None, [f"{_DTENSOR}._dtensor_spec.ShardOrderEntry"], _DTENSOR),
    Safe("2.13", None, [f"{_DTENSOR}.placement_types._StridedShard"], _DTENSOR),
    Safe("2.14", None, ["torch.bcomplex32", LIST_SUBCLASS]),
    Safe("2.14", "2.16", _names("builtins", _EXCEPTIONS)),
    Safe("2.14", "2.16", _names("traceback", "FrameSummary StackSummary")),
    Safe("2.16", None, ["torch.float8_e5m3fnu", NO_RANGE]),
]
RULE_FOR = {need: rule for rule in RULES for need in rule.needs}

# `safe_globals` cannot allow anything from these modules, from the release given.
BLOCKED_MODULES = {"os": "2.6", "sys": "2.6", "posix": "2.6", "nt": "2.6"}
BLOCKED_MODULES |= {"traceback": "2.16", "linecache": "2.16"}
FIRST_WITH_SAFE_GLOBALS = "2.4"
FIRST_WITH_NAMED_GLOBALS = "2.6"  # It takes (object, name) too, and not only the object's own name.

# Of the names of Python 2, torch translates only these, and those in these modules.
TRANSLATED = frozenset(
    """
    __builtin__ copy_reg Queue repr _abcoll UserDict UserList UserString whichdb StringIO cStringIO
    itertools exceptions.StandardError
    """.split()  # noqa: SIM905
)

OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}


def release_number(version: str) -> Release:
    """(2, 13) for "2.13", "2.13.0" or "2.13.0+cpu"."""
    found = re.match(r"v?(\d{1,4})\.(\d{1,4})(?!\d)", version) if isinstance(version, str) else None
    if found is None:
        raise UnsupportedError(f"{quote(version)} is not a torch version; give text such as '2.13'")
    return int(found[1]), int(found[2])


_NUMBERS = {name: release_number(name) for name in RELEASES}


def checked_release(version: str) -> Release:
    release = release_number(version)
    if release < release_number(RELEASES[0]):
        raise UnsupportedError(f"weights_only came in torch {RELEASES[0]}; ask of a later release")
    return release


def rule_in_force(need: str, release: Release) -> Safe | None:
    rule = RULE_FOR.get(need)
    if rule is None or release < _NUMBERS[rule.first]:
        return None
    return rule if rule.end is None or release < _NUMBERS[rule.end] else None
