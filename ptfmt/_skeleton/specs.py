"""The JSON that describes a skeleton, read as people type it.

{"version": 1,
 "dims": {"vocab": 32000},
 "tensors": {"embed.weight": {"shape": ["vocab", 4096], "dtype": "bfloat16"},
             "head.weight": {"tied_to": "embed.weight"}}}
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from .._dtypes import DType
from .._errors import CorruptError, Error, RequestError, UnsupportedError, located
from .._tensors.dense import Tensor, empty
from .._text import quote, suggestion

VERSION = 1
_FIELDS = ("version", "dims", "tensors")
_TENSOR_FIELDS = ("shape", "dtype", "device", "parameter", "requires_grad", "tied_to")
_JSON_FAULTS = {
    r"[\]}]|,\s*[\]}]": "JSON allows no comma before a closing bracket",
    r"//|/\*|#": "JSON allows no comments",
    r"['\u2018\u2019\u201c\u201d]": 'JSON needs straight double quotes (")',
    r"```": "remove the Markdown fence around it",
    r"\s*\Z": "it is empty, or ends too soon",
    r"\(": "a shape is written in square brackets",
    r"True|False|None": "JSON writes these as true, false and null",
}


def read_spec(data: bytes, dims: Mapping[str, int] | None = None) -> dict[str, Tensor]:
    """The tensors of a spec, with no data. `dims` binds or overrides named sizes."""
    spec = _table(_parse(data), _FIELDS)
    with located(place="version"):
        if _count(spec.get("version", VERSION)) != VERSION:
            raise UnsupportedError(f"only version {VERSION} is known; a newer ptfmt may read this")
    with located(place="dims"):
        declared = _table(spec.get("dims", {}))
    sizes = {}
    for name, size in declared.items():
        with located(place=f"dims[{quote(name)}]"):
            sizes[name] = None if size is None else _count(size)
    with located(place="tensors"):
        entries = _table(spec.get("tensors", {}))
        if not entries:
            raise CorruptError('a spec needs some, as in {"w": {"shape": [2], "dtype": "F32"}}')
    builder = _Builder(entries, {**sizes, **(dims or {})})
    tensors = {name: builder.tensor(name) for name in entries}
    for name in dims or ():
        if name not in builder.used and name not in declared:
            known = [*declared, *builder.used]
            raise RequestError(
                f"the spec has no size named {quote(name)}; {suggestion(name, known)}"
            )
    if builder.unbound:
        name, place = next(iter(builder.unbound.items()))
        raise RequestError(
            f'the size {quote(name)} has no value; give it under "dims", or with --dim {name}=N',
            place=place,
        )
    return tensors


class _Builder:
    def __init__(self, entries: dict[str, Any], sizes: dict[str, int | None]) -> None:
        self.used: set[str] = set()
        self.unbound: dict[str, str] = {}  # name -> the first place that uses it
        self._entries = entries
        self._sizes = sizes
        self._made: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        place = f"tensors[{quote(name)}]"
        with located(place=place):
            entry = _table(self._entries[name], _TENSOR_FIELDS)
            if "tied_to" in entry:
                return self._tied(entry, f"{place}.tied_to")
            if name not in self._made:
                self._made[name] = self._make(entry, place)
        return self._made[name]

    def _tied(self, entry: dict[str, Any], place: str) -> Tensor:
        with located(place=place):
            other = _text(entry["tied_to"])
            if len(entry) > 1:
                raise CorruptError("a tied tensor takes all from the other, so has no more fields")
            if other not in self._entries:
                raise CorruptError(
                    f"there is no {quote(other)}; {suggestion(other, self._entries)}"
                )
            if isinstance(self._entries[other], dict) and "tied_to" in self._entries[other]:
                raise CorruptError(f"{quote(other)} is tied too; name the one that has the shape")
        return self.tensor(other)

    def _make(self, entry: dict[str, Any], place: str) -> Tensor:
        for field in ("shape", "dtype"):
            if field not in entry:
                raise CorruptError(f'it has no "{field}"')
        with located(place=f"{place}.shape"):
            if type(entry["shape"]) is not list:
                raise CorruptError(f"expected a list such as [3, 4], not {_shown(entry['shape'])}")
        shape = [self._size(size, f"{place}.shape[{n}]") for n, size in enumerate(entry["shape"])]
        with located(place=f"{place}.dtype"):
            dtype = DType(_text(entry["dtype"]))
        with located(place=f"{place}.device"):
            device = _text(entry.get("device", "cpu")).strip().lower()
        flags = {field: entry.get(field, False) for field in ("parameter", "requires_grad")}
        for field, flag in flags.items():
            if type(flag) is not bool:
                cause = f"expected true or false, not {_shown(flag)}"
                raise CorruptError(cause, place=f"{place}.{field}")
        return empty(shape, dtype, device=device, **flags)

    def _size(self, size: Any, place: str) -> int:
        named = type(size) is str and (size in self._sizes or not re.match(r"\s*[-+]?\d", size))
        if not named:
            with located(place=place):
                return _count(size)
        name = size if size in self._sizes else size.strip()
        self.used.add(name)
        if self._sizes.get(name) is None:
            self.unbound.setdefault(name, place)
        return self._sizes.get(name) or 0


def _parse(data: bytes) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise CorruptError(f"{quote(key)} is given twice; keep one")
        return dict(pairs)

    try:
        text = data.decode(json.detect_encoding(data))
        return json.loads(text.rstrip("\x1a"), object_pairs_hook=table)
    except UnicodeDecodeError as error:
        cause = "this is not UTF-8 text; save the spec as UTF-8, or for a checkpoint use --like"
        raise CorruptError(cause, place=f"byte {error.start:,}") from None
    except json.JSONDecodeError as error:
        faults = (why for form, why in _JSON_FAULTS.items() if re.match(form, text[error.pos :]))
        cause = f"this is not valid JSON: {next(faults, error.msg.lower())}"
        raise CorruptError(cause, place=f"line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise CorruptError("this JSON is nested too deeply to be a spec") from None
    except Error:
        raise
    except ValueError:
        raise CorruptError("a number is too long") from None


def _table(value: Any, fields: Collection[str] | None = None) -> dict[str, Any]:
    if type(value) is not dict:
        raise CorruptError(f"expected an object in braces, not {_shown(value)}")
    for key in value:
        if fields is not None and key not in fields:
            raise CorruptError(f"{quote(key)} is not a field; {suggestion(key.lower(), fields)}")
    return value


def _text(value: Any) -> str:
    if type(value) is not str:
        raise CorruptError(f"expected a name in quotes, not {_shown(value)}")
    return value


def _count(value: Any) -> int:
    """4096, 4096.0 or "4096"."""
    if type(value) is str and re.fullmatch(r"\s*\d{1,18}\s*", value, re.ASCII):
        return int(value)
    whole = type(value) is int or (type(value) is float and value.is_integer() and value < 2**53)
    if not whole or value < 0:
        raise CorruptError(f"expected a whole number of 0 or more, not {_shown(value)}")
    return int(value)


def _shown(value: Any) -> str:
    if value is None or type(value) is bool:
        return json.dumps(value)
    if type(value) is list:
        return "a list"
    if type(value) is dict:
        return "an object"
    return quote(value)
