"""numpy's own formats: one array in a .npy file, and a zip of those, which is a .npz file."""

from __future__ import annotations

import ast
import functools
import math
import re
import sys
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np

from .._containers.bundle import is_litter
from .._containers.zip import ZipBundle
from .._dtypes import DTYPES, Array, DType
from .._errors import CorruptError, UnsupportedError, located
from .._io.sink import Sink
from .._io.source import Source
from .._lazy.derived import swapped
from .._limits import MiB, Steps
from .._pickling.read.unpickler import unpickle
from .._storage.file_stores import SourceStore, after_header
from .._storage.storage import Storage
from .._storage.view import View, c_strides, checked_counts, contiguous_view
from .._tensors.dense import Tensor
from .._text import quote
from .flat import Appender, FlatEntry, Values, is_unicode
from .reading import Contents, Reading

MAGIC = b"\x93NUMPY"
_USUAL_HEADER = 128
_MAX_HEADER_BYTES = 1 * MiB  # A structured array has about 20 for each field.
_STEPS_PER_LITERAL_BYTE = 8
_UNIX = 3
_MAX_NAME_BYTES = 4000  # ptfmt's own limits let it read this much back.
# numpy saves these two under codes that it cannot load again, and the others as bytes of no type.
_FROM_ML_DTYPES = {"<f1": DTYPES["float8_e5m2"], "<c4": DTYPES["complex32"]}

# The header is a Python literal. These match the usual one, which is quicker than parsing it.
_FIELDS = {
    "descr": r"""["']([<>|=]?(?:[biufcSUV]\d{1,9}|[mM]8(?:\[\w{1,12}\])?|O\d?))["']""",
    "fortran_order": r"(True|False)",
    "shape": r"\(((?:\d{1,19}L?,){0,99}(?:\d{1,19}L?)?)\)",
}
_STRING = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|['"].*""", re.DOTALL)
# An operator, a call or a subscript. A long chain of those could overflow the parser's stack.
_EXPRESSION = re.compile(r"[^\w,:()\[\]{}]|[^,:(\[][(\[]")


class NpyHeader(NamedTuple):
    dtype: np.dtype[Any]
    torch_dtype: DType | None
    fortran_order: bool
    shape: tuple[int, ...]
    raw: bytes


def read_npz(bundle: ZipBundle, reading: Reading) -> Contents:
    """What `numpy.load` gives: an array for each .npy file, and the bytes of any other."""
    files = bundle.exact_names()
    tree = {}
    for file, index in files.items():
        head = functools.partial(bundle.head_at, index)
        name = file.removesuffix(".npy")
        is_array = name != file
        if is_array and name in files and not name.endswith(".npy"):
            name = file  # The other file has the shorter name.
        with located(tensor=name, place=bundle.archive.place(index)):
            if is_litter(file) and head(len(MAGIC)) != MAGIC:
                continue
            member = bundle.records.storage(index)
            if is_array:
                tree[name] = _read_array(member, head, reading)
            else:
                tree[name] = _bytes_of(member, "a file among the arrays", reading).tobytes()
    return Contents(tree, "npz", bundle.records)


def _bytes_of(member: Storage, what: str, reading: Reading) -> Array:
    reading.limits.check("pickle_bytes", member.nbytes, what)
    data: Array = member._read(0, member.nbytes)
    return data


def read_npy(source: Source, reading: Reading) -> Any:
    """A lazy tensor or, if torch lacks the dtype, an array."""
    member = Storage(SourceStore(source, reading.limits, mmap=reading.mmap), 0, source.size)
    return _read_array(member, functools.partial(source.read, 0), reading)


def _read_array(member: Storage, head: Callable[[int], bytes], reading: Reading) -> Any:
    header = read_header(head, member.nbytes)
    per_byte = 1 if header.dtype.names is None else _STEPS_PER_LITERAL_BYTE
    reading.budget.work(
        Steps.NPY_HEADER + len(header.raw) * per_byte, "reading the headers of arrays"
    )
    shape = checked_counts(header.shape, "shape", reading.limits)
    size = member.nbytes - len(header.raw)
    needed = math.prod(shape) * header.dtype.itemsize
    if needed != size and not header.dtype.hasobject:
        raise CorruptError(f"its shape and dtype take {needed:,} bytes, but it has {size:,}")
    dtype = header.torch_dtype
    if dtype is None:
        return _read_now(member, header, reading)
    view = contiguous_view(dtype, shape, reading.limits)
    if header.fortran_order:
        view = View(dtype, shape, c_strides(shape[::-1])[::-1])
    member.dtype = dtype
    storage = after_header(member, header.raw, dtype if dtype._storage_class else None)
    if not header.dtype.isnative:
        storage = swapped(storage, dtype._swap_width)
    return Tensor(storage, view)


def _read_now(member: Storage, header: NpyHeader, reading: Reading) -> Any:
    """Strings, dates, records and objects are no tensors, so they are not left in the file."""
    data = _bytes_of(member, "an array that is not a tensor", reading)[len(header.raw) :]
    if header.dtype.hasobject:
        return unpickle(data.tobytes(), reading.context)[0]
    if not header.dtype.itemsize:  # any number of these take no room in the file
        reading.budget.expand(4 * math.prod(header.shape), "an array of empty strings")
    try:
        order: Any = "F" if header.fortran_order else "C"
        array: Any = np.ndarray(header.shape, header.dtype, data, order=order)
        is_text = _has_valid_text(array)
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"numpy cannot hold this array: {error}") from None
    if not is_text:
        raise CorruptError("its text holds a number that is no character")
    return array.astype(header.dtype.newbyteorder("="), copy=False)


def _has_valid_text(array: Array) -> bool:
    if not array.nbytes:
        return True
    if array.dtype.names is not None:
        return all(_has_valid_text(array[name]) for name in array.dtype.names)
    if array.dtype.kind != "U":
        return True
    return bool(np.frombuffer(array.tobytes(), f"{array.dtype.str[0]}u4").max() <= sys.maxunicode)


def read_header(head: Callable[[int], bytes], size: int) -> NpyHeader:
    """`head(n)` gives the first n bytes of a .npy file that has `size`."""
    raw = head(min(_USUAL_HEADER, size))
    if not raw.startswith(MAGIC) or raw[6:7] not in (b"\1", b"\2", b"\3"):
        raise CorruptError("it does not begin as a .npy file does")
    start = 10 if raw[6] == 1 else 12
    end = start + int.from_bytes(raw[8:start], "little")
    if end > min(size, _MAX_HEADER_BYTES):
        raise CorruptError(f"its .npy header claims to be {end:,} bytes long")
    return _parse_header(raw[:end] if end <= len(raw) else head(end), start)


@functools.lru_cache(maxsize=64)
def _parse_header(raw: bytes, start: int) -> NpyHeader:
    text = re.sub(r"(?<=[:,(]) +", "", raw[start:].decode("latin-1").rstrip())
    if re.search(r"descr.:\[", text):
        return _parse_structured(raw, start)
    found = [re.findall(rf"""["']{key}["'] ?:{form}""", text) for key, form in _FIELDS.items()]
    if any(len(values) != 1 for values in found):
        raise CorruptError(f"its .npy header cannot be understood: {quote(text)}")
    (descr,), (order,), (shape,) = found
    sizes = tuple(map(int, re.findall(r"\d+", shape)))
    known = _FROM_ML_DTYPES.get(descr)
    if known is not None:
        return NpyHeader(known._raw, known, order == "True", sizes, raw)
    try:
        dtype = np.dtype("O" if "O" in descr else descr)
    except (TypeError, ValueError):
        raise UnsupportedError(f"numpy has no dtype {quote(descr)} on this machine") from None
    return NpyHeader(dtype, DTYPES.get(dtype.name), order == "True", sizes, raw)


def _parse_structured(raw: bytes, start: int) -> NpyHeader:
    """The fields of records are nested lists, so this header is parsed. No code is run."""
    text = raw[start:].decode("utf-8" if raw[6] == 3 else "latin-1", "replace").strip()
    try:
        if _EXPRESSION.search("".join(_STRING.sub("0", text).split())):
            raise ValueError
        match ast.literal_eval(text):
            case {"descr": list(descr), "fortran_order": bool(order), "shape": tuple(shape)}:
                return NpyHeader(np.lib.format.descr_to_dtype(descr), None, order, shape, raw)
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError, MemoryError):
        pass
    raise CorruptError(f"its .npy header cannot be understood: {quote(text)}")


class NpzWriter:
    """A `FlatWriter` of npz: a plain zip of .npy files, as `numpy.savez` makes it."""

    @staticmethod
    def objection(entry: FlatEntry, names: Container[str]) -> str | None:
        name, dtype, _ = entry
        if not dtype._has_numpy or dtype._ml_dtypes is not None:  # numpy would load it as void.
            return dtype.name
        # A name is a path to whoever unzips the file, and numpy takes "a.npy" to mean "a".
        escapes = name.startswith("/") or name[1:2] == ":" or ".." in name.split("/")[:-1]
        shadowed = name.endswith(".npy") and name.removesuffix(".npy") in names
        fits = is_unicode(name) and len(name.encode()) <= _MAX_NAME_BYTES
        if escapes or shadowed or not fits or "\0" in name or "\\" in name:
            return "such names"
        return None

    def __init__(self, entries: list[FlatEntry], metadata: dict[str, str]) -> None:
        self._entries = entries

    def write(self, sink: Sink, values: Values) -> None:
        import zipfile  # It is slow to import, and reading does not need it.

        file: Any = Appender(sink)
        with zipfile.ZipFile(file, "w") as archive:
            for name, dtype, shape in self._entries:
                # A bare ZipInfo has a fixed date, so that the same tensors give the same file.
                info = zipfile.ZipInfo(f"{name}.npy")
                info.create_system = _UNIX  # On Windows it would name another system.
                with archive.open(info, "w", force_zip64=True) as member:
                    header = {"descr": dtype.numpy.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for piece in values.pieces(name):
                        member.write(piece)
        file.flush()
