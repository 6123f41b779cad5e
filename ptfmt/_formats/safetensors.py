"""The safetensors format: a length, a JSON header, and the tensors back to back."""

from __future__ import annotations

import json
from collections.abc import Container
from functools import partial
from typing import Any

from .._containers.downloads import cut_short
from .._dtypes import DTYPE_CODES, DType
from .._errors import Advice, CorruptError, Error, UnsupportedError, option
from .._io.sink import Sink
from .._io.source import Source
from .._limits import Limits
from .._storage.file_stores import SourceStore
from .._storage.storage import Storage
from .._storage.view import View, checked_counts, contiguous_view
from .._tensors.dense import Tensor
from .._text import quote
from .flat import FlatEntry, Values, is_unicode
from .json_text import parse_json
from .reading import Contents, Reading

_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}
_PAIRS = "float4_e2m1fn_x2"  # torch counts pairs along the last axis, and safetensors values.
_MAX_HEADER_BYTES = 100_000_000  # The safetensors library reads no more.
METADATA = "__metadata__"
_LENGTH = 8
_INT = frozenset({int})

_Form = tuple[View, int, DType | None]  # with its size, and the dtype of its storage


def read_safetensors(source: Source, reading: Reading) -> Contents:
    header, base = read_header(source, reading)
    return contents_of(header, base, source, reading)


def contents_of(header: dict[str, Any], base: int, source: Source, reading: Reading) -> Contents:
    metadata = header.pop(METADATA, None)
    metadata = {} if metadata is None else metadata
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise CorruptError(f"{METADATA} must be a table of strings")
    new_store = partial(SourceStore, source, reading.limits, mmap=reading.mmap)
    guard = reading.guard_of(source)
    store, tree = guard or new_store(), {}
    extents: list[tuple[int, int, str]] = []
    forms: dict[str, _Form] = {}  # by text, whose hashes a file cannot choose
    name = None
    try:
        for name, entry in header.items():
            if type(entry) is not dict:
                raise CorruptError(f"its entry in the header is {quote(entry)}")
            code, shape = entry.get("dtype"), entry.get("shape")
            flat = type(code) is str and type(shape) is list and _INT.issuperset(map(type, shape))
            key = f"{code} {shape}" if flat else ""
            if key not in forms:
                forms[key] = _form(code, shape, reading.limits)
            view, nbytes, typed = forms[key]
            start = _start(entry.get("data_offsets"), nbytes)
            extents.append((start, start + nbytes, name))
            # An empty tensor shares its offset with a neighbour, and must not pass for that one.
            home = store if nbytes else new_store()
            tree[name] = Tensor(Storage(home, base + start, nbytes, typed), view)
    except Error as error:
        raise error.at(tensor=name) from None
    size = base + _check_packing(extents)
    if size > source.size:
        raise cut_short(source.size, size)
    if size < source.size:
        raise CorruptError(
            f"{source.size - size:,} stray bytes follow the last tensor",
            advice="`ptfmt repack --salvage` keeps the tensors, which no checksum can vouch for",
        )
    return Contents(tree, "safetensors", source=source, guard=guard, details={"metadata": metadata})


def read_header(source: Source, reading: Reading) -> tuple[dict[str, Any], int]:
    """The header, and the offset at which the data begins."""
    length = int.from_bytes(source.read(0, _LENGTH), "little")
    if _LENGTH + length > source.size:
        raise cut_short(source.size, _LENGTH + length, "at least ")
    reading.limits.check("index_bytes", length, "the safetensors header")
    source.prefetch(0, _LENGTH + length)
    try:
        text = source.read(_LENGTH, length).decode()
    except UnicodeDecodeError:
        raise CorruptError("the safetensors header is not UTF-8: the file is damaged") from None
    return parse_json(text, "the safetensors header", reading.budget), _LENGTH + length


def _form(code: Any, shape: Any, limits: Limits) -> _Form:
    if type(code) is not str:
        raise CorruptError("its entry in the header has no dtype")
    shape = checked_counts(shape, "shape", limits)
    if code not in DTYPE_CODES:
        raise UnsupportedError(f"torch has no dtype for safetensors' {quote(code)}")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise UnsupportedError(f"F4 values of shape {quote(shape)} do not come in pairs")
        shape = (*shape[:-1], shape[-1] // 2)
    view = contiguous_view(DTYPE_CODES[code], shape, limits)
    return view, view.nbytes, view.dtype if view.dtype._storage_class else None


def _start(offsets: Any, nbytes: int) -> int:
    start, stop = offsets if type(offsets) is list and len(offsets) == 2 else (None, None)
    if type(start) is not int or type(stop) is not int or start < 0 or stop - start != nbytes:
        shown = quote(checked_counts(offsets, "list of offsets"))
        raise CorruptError(
            f"its offsets are {shown}, but its shape and dtype take {nbytes:,} bytes"
        )
    if stop >> 63:
        raise CorruptError("its offsets are too large to address")
    return start


def _check_packing(extents: list[tuple[int, int, str]]) -> int:
    """The size of the data. The format allows neither gaps nor overlaps in it."""
    end = 0
    for start, stop, name in sorted(extents):
        if start < end:
            raise CorruptError("its data overlaps another's: the header is damaged", tensor=name)
        if start > end:
            raise CorruptError(
                f"its data follows a gap of {start - end:,} bytes: the header is damaged",
                tensor=name,
            )
        end = stop
    return end


class SafetensorsWriter:
    """A `FlatWriter`. `head` is all that comes before the data, and `offsets` are in the file."""

    @staticmethod
    def objection(entry: FlatEntry, names: Container[str]) -> str | None:
        if entry.dtype not in _CODES or (entry.dtype.name == _PAIRS and not entry.shape):
            return entry.dtype.name
        if not is_unicode(entry.name) or entry.name == METADATA:
            return "such names"
        return None

    def __init__(self, entries: list[FlatEntry], metadata: dict[str, str]) -> None:
        # The widest come first, as in the library's own files, so that every tensor is aligned.
        ordered = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
        fields: dict[str, object] = {METADATA: metadata}
        fields.update(dict.fromkeys(entry.name for entry in entries))  # They keep their order.
        offset, starts = 0, {}
        for entry in ordered:
            shape = list(entry.shape)
            if entry.dtype.name == _PAIRS:
                shape[-1] *= 2
            starts[entry.name] = offset
            offset += entry.nbytes
            extent = [starts[entry.name], offset]
            code = _CODES[entry.dtype]
            fields[entry.name] = {"dtype": code, "shape": shape, "data_offsets": extent}
        text = json.dumps(fields, separators=(",", ":")).encode()
        header = text + b" " * (-len(text) % 8)
        if len(header) > _MAX_HEADER_BYTES:
            raise UnsupportedError(
                f"{len(entries):,} tensors need a longer header than safetensors allows",
                advice=Advice.naming("write shards, with {}", option("max_shard_size")),
            )
        self.head = len(header).to_bytes(_LENGTH, "little") + header
        self.offsets = {name: len(self.head) + start for name, start in starts.items()}
        self.size = len(self.head) + offset

    def write(self, sink: Sink, values: Values) -> None:
        sink.write_at(0, self.head)
        values.write_in_a_row(sink, len(self.head), self.offsets)
