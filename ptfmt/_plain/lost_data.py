"""Numbers in bulk are never left out unasked, even those that no tensor can stand for.

Those are called unread here: a checkpoint that is held as bytes, an array of a kind that torch
lacks or that a foreign function rebuilds, and arrays inside a live object of the caller's.
"""

from __future__ import annotations

import array
import gc
from collections.abc import Iterable
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._bridge import is_torch_tensor
from .._checkpoint import Checkpoint, opened_of
from .._errors import Advice, Error, UnsupportedError
from .._formats.embedded import bytes_in, embedded_bytes, embedded_ids
from .._limits import Budget
from .._opaque import Opaque, is_pickled_array
from .._storage.storage import Storage
from .._tensors.base import BaseTensor
from .._tensors.dense import Tensor
from .._tensors.tensor_like import is_numeric_array, is_tensor_like
from .._text import quote, quote_all, shell_option
from .._tree.children import child_values, is_container
from .._tree.survey import Survey

_MAX_FIELDS = 8  # numpy's state has five


def unread_data(survey: Survey) -> list[Any]:
    """The values of a structure that hold unread data."""
    values: Iterable[Any] = (node for node in survey.containers if type(node) is Opaque)
    has_objects = not all(issubclass(kind, np.generic) for kind in survey.other_types)
    embedded = embedded_ids(survey)
    if has_objects or embedded:
        members = (child_values(node)[0] for node in survey.containers)
        values = chain([survey.root], *members)
    arrays = (value for value in survey.tensor_likes if type(value) is not Tensor)
    return [v for v in chain(values, arrays) if id(v) in embedded or _has_unread_array(v)]


def is_data(value: Any) -> bool:
    """Whether it is a tensor, or a value that one can stand for."""
    return isinstance(value, (BaseTensor, Storage)) or is_numeric_array(value)


def is_unread_data(value: Any) -> bool:
    return embedded_bytes(value) is not None or _has_unread_array(value)


def _has_unread_array(value: Any) -> bool:
    if is_pickled_array(value):  # An array of objects holds its items as plain values.
        return not isinstance(value._wrapped(), list)
    if _has_unbuilt_array(value):
        return True
    if isinstance(value, np.ndarray):
        return not is_numeric_array(value) and leads_to_numbers(value)
    is_live = gc.is_tracked(value) and not (is_container(value) or is_tensor_like(value))
    return is_live and leads_to_numbers(value)


def _has_unbuilt_array(value: Any) -> bool:
    """Whether a foreign object is made from the dtype and the bytes of a numpy array."""
    if type(value) is not Opaque:
        return False
    args = Opaque.args(value)
    for part in (args, *args[:_MAX_FIELDS], Opaque.state(value)):
        fields = part[:_MAX_FIELDS] if type(part) is tuple else ()
        has_dtype = any(isinstance(field, np.dtype) and _has_numbers(field) for field in fields)
        if has_dtype and any(type(field) in (bytes, bytearray) for field in fields):
            return True
    return False


def leads_to_numbers(root: Any) -> bool:
    """Whether there is an array or a tensor in any object, or in what it refers to."""
    waiting, seen = [root], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (type, ModuleType, FunctionType)):
            continue
        seen[id(value)] = value  # It is kept, so that its id is not used again.
        if isinstance(value, np.ndarray):
            if value.size and _has_numbers(value.dtype):
                return True
            waiting += value.ravel().tolist() if value.dtype.hasobject else ()
        elif isinstance(value, array.array):
            if value and value.typecode not in "uw":  # Those two are text.
                return True
        elif is_tensor_like(value) or is_torch_tensor(value):
            return True
        else:
            waiting += gc.get_referents(value)
    return False


def _has_numbers(dtype: np.dtype[Any]) -> bool:
    if dtype.names is None:
        return dtype.base.kind not in "SUOMm"  # text, objects and dates
    return any(_has_numbers(dtype[name]) for name in dtype.names)


def refuse_lost_data(
    dropped: Iterable[tuple[str, Any]], source: Checkpoint, budget: Budget
) -> None:
    """Raise if there is data in any of these named values, which nobody asked to leave out."""
    lost = {}
    verdicts: dict[int, bool] = {}
    for name, value in list(dropped):  # The list keeps each value, and so its id.
        key = id(bytes_in(value) or value)
        if key not in verdicts:
            verdicts[key] = _holds_data(value, source, budget)
        if verdicts[key]:
            lost[name] = value
    if not lost:
        return
    name, value = next(iter(lost.items()))
    python = f"leave it out with exclude={name!r}"
    command = f"leave it out with {shell_option('--exclude', name)}"
    if embedded_bytes(value) is not None:
        what = "a checkpoint that is held as bytes"
        python += f", or convert that checkpoint with key={name!r}"
        command += (
            f", or read that checkpoint with 'ptfmt convert' and {shell_option('--key', name)}"
        )
    elif is_data(value):
        what = "a tensor that cannot be parted from the foreign object that it is in"
        python += ", or use ptfmt.convert with a .safetensors target, which names every tensor"
        command += ", or use 'ptfmt convert' with a .safetensors target, which names every tensor"
    elif _has_unbuilt_array(value) and not is_pickled_array(value):
        what = f"an array that only {quote(Opaque.name(value))} can rebuild"
    elif isinstance(value, (np.ndarray, Opaque)):
        what = "a numpy array of a kind that torch lacks"
    else:
        what = "an object that has arrays or tensors in it"
        python += ", or pass a dict of what it holds"
    raise UnsupportedError(
        f"the data of {quote_all(lost, 4)} would be lost: {quote(name)} is {what}",
        advice=Advice(python, command),
    )


def _holds_data(value: Any, source: Checkpoint, budget: Budget) -> bool:
    """An embedded checkpoint is opened to tell, since Megatron saves even None in one."""
    if is_data(value):
        return True
    data = embedded_bytes(value)
    if data is None:
        return _has_unread_array(value)
    try:
        tree = opened_of(source).reading.read_nested(bytes(data))
    except Error:
        return True  # Nothing shows that it holds none.
    inner = Survey(tree, budget.limits, budget=budget)
    values = [*inner.tensor_likes, *unread_data(inner)]
    return any(_holds_data(found, source, budget) for found in values)
