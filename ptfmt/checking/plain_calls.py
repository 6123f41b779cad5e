"""The checks that the allowed constructors of plain values make on their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from encodings import aliases, normalize_encoding
from typing import Any

from ..values import Device
from .standins import Made, Table, is_hashable, require

_WRONG = "its arguments are wrong"
_COLLECTIONS = ("builtins.set", "builtins.bytearray", "_codecs.encode")
_ENCODINGS = {*aliases.aliases, *aliases.aliases.values()}
_DEVICE_TYPES = """
    cpu cuda ipu xpu mkldnn opengl opencl ideep hip ve fpga maia ort xla lazy vulkan mps meta hpu
    mtia privateuseone
"""


def members(value: object) -> Sequence[Any] | None:
    """What iterating `value` gives, as far as that is known. None if it cannot be iterated."""
    if isinstance(value, Table):
        return [*value.fields, *[None] * value.has_other_keys]
    if isinstance(value, Made) and value.name in _COLLECTIONS:
        return ()
    return value if isinstance(value, list | tuple | str) else None


def _iterated(value: object) -> Sequence[Any]:
    found = members(value)
    require(found is not None, _WRONG)
    return found or ()


def size(sizes: object = ()) -> tuple[int, ...]:
    numbers = _iterated(sizes)
    require(all(isinstance(n, int) and abs(n) < 1 << 63 for n in numbers), "a size is no integer")
    return tuple(map(int, numbers))


def _ordered_dict(items: object = ()) -> Table:
    made = Table("collections.OrderedDict")
    if isinstance(items, Table):
        made.fields, made.has_other_keys = dict(items.fields), items.has_other_keys
    else:
        for pair in _iterated(items):
            require(isinstance(pair, list | tuple | str) and len(pair) == 2, _WRONG)
            require(is_hashable(pair[0]), "a key cannot be hashed")
            made.set(*pair)
    return made


def _counter(items: object = None) -> Table:
    _set(() if items is None else items)
    return Table("collections.Counter")


def _set(items: object = ()) -> Made:
    require(all(map(is_hashable, _iterated(items))), "an item cannot be hashed")
    return Made("builtins.set")


def _encode(text: object, encoding: str = "utf-8", errors: object = "strict") -> Made:
    require(type(text) is type(errors) is str and len(encoding) < 64, _WRONG)
    # Asking `codecs` would import a module that the file names.
    require(normalize_encoding(encoding.lower()) in _ENCODINGS, "its encoding is unknown")
    return Made("_codecs.encode")


def _bytearray(source: Any = (), *encoding: Any) -> Made:
    if isinstance(source, str) or encoding:
        _encode(source, encoding[0] if encoding else "", *encoding[1:])
    elif not (isinstance(source, int) and source >= 0):
        require(all(isinstance(n, int) and 0 <= n < 256 for n in _iterated(source)), _WRONG)
    return Made("builtins.bytearray")


def _complex(*parts: Any) -> Made:
    require(len(parts) < 3 and all(isinstance(part, int | float) for part in parts), _WRONG)
    return Made("builtins.complex")


def _device(kind: Any, index: Any = None) -> Made:
    require(type(kind) is str and (index is None or type(index) is int), _WRONG)
    require(Device(kind, index).type in _DEVICE_TYPES.split(), "torch has no such device")
    return Made("torch.device")


FUNCTIONS: dict[str, Callable[..., object]] = {
    "torch.Size": size,
    "torch.device": _device,
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": _counter,
    "_codecs.encode": _encode,
    "builtins.set": _set,
    "builtins.bytearray": _bytearray,
    "builtins.complex": _complex,
}
