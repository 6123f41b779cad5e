"""Writing the pickle that `torch.save` would, without torch's classes to hand.

The bytes of a pickle depend on more than the values. CPython's C pickler numbers every string,
tuple, container, global and call result in a memo, and writes a second use of the same *object*
as that number. It also batches items in its own way. This module does both exactly alike.

It never calls an object's own `__reduce__`: each type has a writer here or a reducer in the
registry. A container's writer is a generator of its members, so depth uses no Python stack.
"""

from __future__ import annotations

import os
import struct
from _compat_pickle import REVERSE_IMPORT_MAPPING, REVERSE_NAME_MAPPING
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...dtypes import Array, DType
from ...errors import (
    Advice,
    Error,
    UnsupportedError,
)
from ...opaque import GETATTR, Global, Opaque, Origins
from ...storage.storage import Storage
from ...tensors.dense import Tensor
from ...text import escape, quote
from ...tree.names import place_of
from ...values import TensorLayout
from .. import opcodes as op
from ..globals.family import Call, StorageOf
from ..globals.known import CONSTANTS, ORDERED_DICT, SAFE, storage_class
from ..globals.plain_values import check_attribute_name
from ..globals.registry import COMMON, builder_for, reducer_for, tensor_reducer_for
from ..globals.tensors import reduce_array, reduce_tensor
from .keys import StorageKeys
from .memo import Memo
from .templates import SHARED_LOCATIONS, Templates

Members = Iterator[Any]
_BATCH = 1000
_MIN_BULK = 16  # fewer keys and values than this are quicker to write one by one
_MAX_BULK = 250  # One tie or odd value sends this many the slow way.
_MAX_INT_BITS = 2039  # what LONG1 can hold; weights_only=True refuses LONG4


class Emitter:
    """Writes one pickle, and collects in `keys` the storages that it refers to."""

    def __init__(
        self, keys: StorageKeys, allow_globals: Collection[str] = (), memo: Memo | None = None
    ) -> None:
        self.keys = keys
        self.out = bytearray()
        self.memo = Memo() if memo is None else memo
        self._allowed = allow_globals
        self._origins: Origins | None = None  # set while inside a foreign object
        self._unfinished: set[int] = set()
        self._templates = Templates(self.out, self.memo, keys)

    def dump(self, root: Any) -> bytes:
        """The whole pickle of `root`."""
        self.write(root)
        return b"".join((op.HEADER, self.out, op.STOP))

    def write(self, root: Any) -> None:
        """Add to `out` the opcodes that put `root` on the stack."""
        out, memo, writers = self.out, self.memo.by_identity, _WRITERS
        stack: list[Members] = [iter((root,))]
        owners: list[Any] = [root]
        value = root
        try:
            while stack:
                for value in stack[-1]:
                    if id(value) in memo:
                        out += op.get(memo[id(value)])
                        continue
                    members = writers.get(type(value), Emitter._other)(self, value)
                    if members is not None:
                        stack.append(members)
                        owners.append(value)
                        value = self  # an error before the first member belongs to the owner
                        break
                else:
                    stack.pop()
                    value = owners.pop()
        except Error as error:
            raise error.at(place=place_of(root, [value, *reversed(owners)])) from None

    def _begin(self, value: Any) -> None:
        """Mark a value that is numbered only after its members, so cannot be one of them."""
        if id(value) in self._unfinished:
            raise UnsupportedError(
                "it contains itself, and weights_only=True can load a cycle only if it is "
                "entered at a list or a dict"
            )
        self._unfinished.add(id(value))

    def _end(self, value: Any) -> None:
        self._unfinished.remove(id(value))
        self.out += self.memo.put_object(value)

    def _none(self, value: None) -> None:
        self.out += op.NONE

    def _bool(self, value: bool) -> None:
        self.out += op.NEWTRUE if value else op.NEWFALSE

    def _int(self, value: int) -> None:
        if value.bit_length() > _MAX_INT_BITS and value != -(1 << _MAX_INT_BITS):
            raise UnsupportedError(f"weights_only=True cannot load {quote(value)}")
        self.out += op.integer(value)

    def _float(self, value: float) -> None:
        self.out += op.double(value)

    def _str(self, value: str) -> None:
        try:
            self.out += op.text(value)
        except struct.error:
            raise UnsupportedError("it is 4 GiB or longer; save it as a uint8 array") from None
        self.out += self.memo.put_object(value)

    def _tuple(self, items: tuple[Any, ...]) -> Members | None:
        if not items:
            self.out += op.EMPTY_TUPLE
            return None
        return self._filled_tuple(items)

    def _filled_tuple(self, items: tuple[Any, ...]) -> Members:
        self._begin(items)
        if len(items) > 3:
            self.out += op.MARK
            yield from items
            self.out += op.TUPLE
        else:
            yield from items
            self.out += op.SHORT_TUPLES[len(items)]
        self._end(items)

    def _list(self, items: list[Any]) -> Members:
        self.out += op.EMPTY_LIST
        self.out += self.memo.put_object(items)
        return self._batches(items[:], 1, exact=True)

    def _dict(self, table: dict[Any, Any]) -> Members:
        self.out += op.EMPTY_DICT
        self.out += self.memo.put_object(table)
        return self._batches(list(chain.from_iterable(table.items())), 2, exact=True)

    def _batches(self, members: Sequence[Any], width: int, *, exact: bool) -> Members:
        """List items (`width` 1) or keys and values (2). The C pickler has one loop for exact
        lists and dicts and another for the rest, and they differ at the edges."""
        one, many = (op.APPEND, op.APPENDS) if width == 1 else (op.SETITEM, op.SETITEMS)
        end = len(members)
        if exact and width == 2 and members:
            end += 1  # a full last batch is followed by an empty one
        for start in range(0, end, _BATCH * width):
            batch = members[start : start + _BATCH * width]
            alone = len(members if exact else batch) == width
            if not alone:
                self.out += op.MARK
            if width == 2 and len(batch) >= _MIN_BULK and self._origins is None:
                for at in range(0, len(batch), _MAX_BULK):
                    run = batch[at : at + _MAX_BULK]
                    if not self._templates.write_items(run):
                        yield from run
            else:
                yield from batch
            self.out += one if alone else many

    def _ordered_dict(self, table: OrderedDict[Any, Any]) -> Members:
        self._global(ORDERED_DICT)
        self.out += op.EMPTY_TUPLE + op.REDUCE
        self.out += self.memo.put_object(table)
        yield from self._batches(list(chain.from_iterable(table.items())), 2, exact=False)
        if vars(table):
            for name in vars(table):
                check_attribute_name(name)
            yield dict(vars(table))
            self.out += op.BUILD

    def _opaque(self, value: Opaque) -> Members:
        if value._making == "reference":
            self._global(value._global)
            return
        if value.kwargs:
            raise UnsupportedError(f"protocol 2 cannot pass keywords to {quote(value.name)}")
        self._begin(value)
        yield value._callee
        outer = self._origins
        if value._origins is not None and value._global not in SAFE:
            self._origins = value._origins
        yield tuple(value.args)
        self.out += op.NEWOBJ if value._making == "new" else op.REDUCE
        self._end(value)
        yield from self._batches(list(value.list_items or ()), 1, exact=False)
        pairs = chain.from_iterable((value.dict_items or {}).items())
        yield from self._batches(list(pairs), 2, exact=False)
        if value._has_state or value.state is not None:
            yield value.state
            self.out += op.BUILD
        self._origins = outer

    def _as_it_came(self, value: Any) -> Members | None:
        """Inside a foreign object, a numpy value from the file stays one: its class expects it."""
        form = None if self._origins is None else self._origins.form_of(value)
        return None if form is None else self._standing_for(form, value)

    def _standing_for(self, form: Opaque, value: Any) -> Members:
        yield form
        self.memo.alias_object(value, form)

    def _global(self, name: Global) -> None:
        if name in self.memo.by_value:
            self.out += op.get(self.memo.by_value[name])
            return
        # Allowing a class allows the numpy values and builtins that ptfmt rebuilt inside it.
        rebuilt = self._origins is not None and (name in CONSTANTS or bool(builder_for(name)))
        if name not in SAFE and str(name) not in self._allowed and not rebuilt:
            raise UnsupportedError(
                f"it needs {quote(str(name))}, which torch.load(weights_only=True) refuses",
                advice=Advice(
                    f"remove it, or pass allow_globals=[{quote(str(name))}]",
                    f"remove it, or pass --allow-global {quote(str(name))} or --drop-foreign",
                ),
            )
        self._spell_global(name)

    def _spell_global(self, name: Global) -> None:
        if not (str(name).isprintable() and name.module and name.qualname):
            raise UnsupportedError(f"{quote(str(name))} cannot be written as a global's name")
        outer, *inner = name.qualname.split(".")
        for _ in inner:  # protocol 2 reaches a nested class through getattr
            self._spell_once(GETATTR)
        self._spell_once(Global(name.module, outer))
        for attribute in inner:
            self.out += op.text(attribute) + op.SHORT_TUPLES[2] + op.REDUCE
        if inner:
            self.out += self.memo.put_value(name)

    def _spell_once(self, name: Global) -> None:
        if name in self.memo.by_value:
            self.out += op.get(self.memo.by_value[name])
            return
        # Protocol 2 uses the names of Python 2.
        module = REVERSE_IMPORT_MAPPING.get(name.module, name.module)
        module, qualname = REVERSE_NAME_MAPPING.get(name, (module, name.qualname))
        self.out += op.GLOBAL + f"{module}\n{qualname}\n".encode()
        self.out += self.memo.put_value(name)

    def _call(self, call: Call, value: Any = None) -> Members:
        """`value` is the object that the call stands for, if the structure can refer to it."""
        value = call if value is None else value
        self._begin(value)
        yield from call
        self.out += op.REDUCE
        self._end(value)

    def _layout(self, layout: TensorLayout) -> Members:
        if layout in self.memo.by_value:
            self.out += op.get(self.memo.by_value[layout])
        else:
            yield COMMON.reducers[TensorLayout](layout)
            self.memo.alias_value(layout, self.memo.count - 1)

    def _array(self, array: Array) -> Members | None:
        if self._origins is not None:
            members = self._as_it_came(array)
            if members is not None:
                return members
        if self._templates.write_array(array):
            return None
        return self._call(reduce_array(array), array)

    def _tensor(self, tensor: Tensor) -> Members | None:
        if self._templates.write_tensor(tensor):
            return None
        return self._call(reduce_tensor(tensor, COMMON.tensor_reducers[Tensor]), tensor)

    def _storage(self, storage: Storage) -> None:
        self._persistent_id(StorageOf(storage, storage.dtype))

    def _persistent_id(self, reference: StorageOf) -> None:
        tensor_like, dtype = reference
        key = self.keys.key_for(tensor_like, dtype)
        self.memo.keep_alive(tensor_like)
        storage = tensor_like.storage if isinstance(tensor_like, Tensor) else tensor_like
        tag, device = "storage", "cpu"
        if isinstance(storage, Storage):
            tag, device = storage._tag, storage.device
        self.out += op.MARK
        self._literal(tag)
        self._global(storage_class(dtype))
        if key < len(self.memo.storage_keys):
            self.out += op.get(self.memo.storage_keys[key])
        else:
            self.out += op.text(str(key))
            self.out += self.memo.put_storage_key()
        if device in SHARED_LOCATIONS:
            self._literal(device)
        else:
            self.out += op.text(device)
            self.out += self.memo.put()
        itemsize = dtype.itemsize if dtype is not None and dtype._storage_class else 1
        self.out += op.integer(self.keys.sizes[key] // itemsize) + op.TUPLE
        self.out += self.memo.put()
        self.out += op.BINPERSID

    def _literal(self, text: str) -> None:
        """A constant in torch's source, which user data may happen to share."""
        memo = self.memo
        if text in memo.by_value:
            self.out += op.get(memo.by_value[text])
            return
        if id(text) in memo.by_identity:
            self.out += op.get(memo.by_identity[id(text)])
        else:
            self._str(text)
        memo.alias_value(text, memo.by_identity[id(text)])

    def _other(self, value: Any) -> Members | None:
        members = self._as_it_came(value)
        if members is not None:
            return members
        reducer = reducer_for(type(value))
        if reducer is not None:
            reduced = reducer(value)
            return self._call(reduced, value) if isinstance(reduced, Call) else iter((reduced,))
        tensor_reducer = tensor_reducer_for(type(value))
        if tensor_reducer is not None:
            return self._call(reduce_tensor(value, tensor_reducer), value)
        if isinstance(value, np.ndarray):
            return self._call(reduce_array(value), value)
        return iter((_as_plain_value(value),))


_WRITERS: dict[type, Callable[[Emitter, Any], Members | None]] = {
    type(None): Emitter._none,
    bool: Emitter._bool,
    int: Emitter._int,
    float: Emitter._float,
    str: Emitter._str,
    tuple: Emitter._tuple,
    list: Emitter._list,
    dict: Emitter._dict,
    OrderedDict: Emitter._ordered_dict,
    Opaque: Emitter._opaque,
    Global: Emitter._global,
    Call: Emitter._call,
    TensorLayout: Emitter._layout,
    np.ndarray: Emitter._array,
    Tensor: Emitter._tensor,
    Storage: Emitter._storage,
    StorageOf: Emitter._persistent_id,
}


# Values that have no writer: the few that can be converted, and advice for the rest


def _as_plain_value(value: Any) -> Any:
    """The Python number or string that equals a numpy scalar. Anything else is refused."""
    if isinstance(value, (np.str_, np.bytes_)):
        return value.item()
    if isinstance(value, np.generic):
        DType(value.dtype)  # refuses longdouble, which would be rounded, and dates
        return value.item()
    name = escape(f"{type(value).__module__}.{type(value).__qualname__}")
    raise UnsupportedError(f"torch.load(weights_only=True) refuses a {name}; {_advice(value)}")


def _advice(value: Any) -> str:
    if isinstance(value, np.dtype) or (type(value) is type and issubclass(value, np.generic)):
        return "use ptfmt.DType(dtype)"
    if hasattr(type(value), "state_dict"):  # a module, an optimizer or a scheduler
        return "pass its .state_dict()"
    if isinstance(value, os.PathLike):
        return "convert it with str()"
    if isinstance(value, Mapping):
        return "convert it with dict()"
    for base in (list, tuple, str, int, float, set):
        if isinstance(value, base):
            return f"convert it with {base.__name__}()"
    if hasattr(value, "__array__"):
        return "convert it with np.asarray()"
    return "convert it to plain dicts, lists, strings, numbers and arrays"
