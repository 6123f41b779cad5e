"""The caller's own objects as plain data, for `save(drop_foreign=True)`.

Each is described as the `Opaque` that a file would give, so the same rules reduce both. The
description is read from the object's fields and items: no `__reduce__` or `__getstate__` is called.
"""

from __future__ import annotations

import enum
import io
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from .._bridge import loaded_torch
from .._bridge.incoming import Importer, torch_types
from .._errors import UnsupportedError
from .._limits import BYTES_PER_VALUE, Budget
from .._opaque import Global, Opaque
from .._text import quote, quote_all
from .._tree.children import child_values, is_container
from .._tree.rebuild import DROP
from .._tree.survey import Survey
from .lost_data import is_data, is_unread_data, leads_to_numbers
from .rules import make_plain

_SEQUENCES = (list, deque, set, frozenset)
# These give the value of a subclass as its base class, whatever the subclass makes of `str()`.
_SCALARS: dict[type, Any] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: lambda value: memoryview(value).tobytes(),
}


def as_plain_data(
    obj: Any, allowed: Collection[str], *, allow_reserved: bool
) -> tuple[Any, list[str]]:
    """A copy that `save` takes, and the names of what has no plain form and is left out."""
    survey = Survey(_Describer(allow_reserved).translate(obj), unfold=False)
    values = sum(len(child_values(node)[0]) for node in survey.containers)
    budget = Budget(input_bytes=values * BYTES_PER_VALUE)
    plain, changes = make_plain(survey, allowed, budget, is_live=True)
    dropped = {change.name: change.old for change in changes if change.new is DROP}
    lost = [name for name, value in dropped.items() if is_data(value) or is_unread_data(value)]
    if lost:
        raise UnsupportedError(
            f"the tensors or arrays in {quote_all(lost, 4)} have no plain form, and would be lost",
            advice="pass a dict of them, or leave the value out",
        )
    return plain.root, list(dropped)


class _Describer(Importer):
    """What it cannot describe in full is left as it is, for the rules to drop."""

    def __init__(self, allow_reserved: bool) -> None:
        torch = loaded_torch()
        super().__init__(torch, allow_reserved=allow_reserved)
        self._torchs = () if torch is None else torch_types(torch)

    def _convert(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, self._torchs):
            return super()._convert(value)
        if _has_extra_state(value):
            raise UnsupportedError(
                f"{quote(value)} has extra state, which only its own code can give",
                advice="pass its .state_dict()",
            )
        if kind.__module__.partition(".")[0] == "ptfmt":
            return self._copy(value) if is_container(value) else value
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            return self._described(value.ravel().tolist())
        if isinstance(value, (np.ndarray, np.generic)):
            return value
        if isinstance(value, (type, FunctionType, BuiltinFunctionType)):
            return f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, enum.Enum):
            is_mutable = isinstance(value._value_, (dict, *_SEQUENCES))  # A key needs a hash.
            return self._described(value._value_) if is_mutable else self._twin(value._value_)
        if isinstance(value, (PurePath, Decimal)):
            return str(value)
        if kind is io.BytesIO:
            return value.getvalue()
        if isinstance(value, (tuple, *_SCALARS)):
            return value if leads_to_numbers(_fields_of(value)) else self._immutable(value)
        if isinstance(value, (dict, *_SEQUENCES)) or _has_only_fields(kind):
            return self._described(value)
        return value

    def _immutable(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._twin, value))
        return next(plain(value) for base, plain in _SCALARS.items() if isinstance(value, base))

    def _described(self, value: Any) -> Opaque:
        # No `allow_globals` can name this, since the class might not take what is made up here.
        name = Global(type(value).__module__, f"<live {type(value).__qualname__}>")
        made = Opaque(name)._called("new", ())
        if isinstance(value, dict):
            Opaque.dict_items.set(made, dict(value))
        elif isinstance(value, _SEQUENCES):
            Opaque.list_items.set(made, list(value))
        Opaque.state.set(made, _fields_of(value) or None)
        return self._copy(made)  # type: ignore[no-any-return]


def _has_extra_state(value: Any) -> bool:
    torch = loaded_torch()
    if torch is None or not isinstance(value, torch.nn.Module):
        return False
    return type(value).get_extra_state is not torch.nn.Module.get_extra_state


def _has_only_fields(kind: type) -> bool:
    """Whether its objects keep nothing in C, as a datetime or a random generator does."""
    made_in_c = (b for b in kind.__mro__ if type(vars(b).get("__new__")) is BuiltinFunctionType)
    has_fields = kind.__dictoffset__ != 0 or hasattr(kind, "__slots__")
    return has_fields and next(made_in_c) in (object, SimpleNamespace)


def _fields_of(value: Any) -> dict[str, Any]:
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):  # The slot is empty.
                    fields[name] = member.__get__(value)
    return fields
