"""Writing the pickle that `torch.save` would, without torch's classes to hand.

The bytes of a pickle depend on more than the values. CPython's C pickler numbers every string,
tuple, container, global and call result in a memo, and writes a second use of the same *object*
as that number. It also batches items in its own way. This module does both exactly alike.

It never calls an object's own `__reduce__`: each type has a writer here or a reducer in the
registry. A container's writer gives an iterator of its members, so depth uses no Python stack.
"""

from __future__ import annotations

import os
import struct
from _compat_pickle import REVERSE_IMPORT_MAPPING, REVERSE_NAME_MAPPING
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np

from ..._dtypes import Array, DType
from ..._errors import Advice, Error, UnsupportedError
from ..._opaque import GETATTR, Global, Opaque, Origins
from ..._storage.arrays import is_flat, lay_out
from ..._storage.storage import Storage
from ..._storage.view import View
from ..._tensors.base import check_differentiable
from ..._tensors.dense import Tensor
from ..._text import escape, quote
from ..._tree.names import place_of
from ..._values import TensorLayout
from .. import opcodes as op
from ..globals.family import Call, StorageOf
from ..globals.known import (
    CONSTANTS,
    ORDERED_DICT,
    PLAIN_PARAMETER,
    SAFE,
    TENSOR_V2,
    TENSOR_V3,
    storage_class,
)
from ..globals.plain_values import check_attribute_name
from ..globals.registry import COMMON, builder_for, reducer_for, tensor_reducer_for
from ..globals.tensors import flag_comes_later, reduce_array, reduce_tensor
from .keys import StorageKeys
from .memo import Memo
from .templates import Template

Members = Iterator[Any]
_BATCH = 1000
_MIN_RUN = 8  # Fewer numbers than this are quicker to write one by one.
_NUMBERS = frozenset({int, float, bool, type(None)})
_SHARED_LOCATIONS = ("cpu", "meta", "mps")  # torch makes other tags, such as "cuda:0", for each use
_MAX_SHORT_TEXT = 128  # characters, of up to four bytes each
_TEXT_HEADS = [op.WITH_U32(op.BINUNICODE, length) for length in range(4 * _MAX_SHORT_TEXT)]
_OR_DROP = "or write it as plain data with save(..., drop_foreign=True)"
_MAX_INT_BITS = 2039  # what LONG1 can hold; weights_only=True refuses LONG4


class Emitter:
    """Writes one pickle, and collects in `keys` the storages that it refers to.

    `replacements` has, by the id of a tensor, another to write in its place.
    """

    def __init__(
        self,
        keys: StorageKeys,
        allow_globals: Collection[str] = (),
        memo: Memo | None = None,
        replacements: Mapping[int, Any] | None = None,
    ) -> None:
        self.keys = keys
        self.out = bytearray()
        self.memo = Memo() if memo is None else memo
        self._allowed = allow_globals
        self._replacements = replacements
        self._origins: Origins | None = None  # set while inside a foreign object
        self._unfinished: set[int] = set()
        # A form is all that a tensor's opcodes depend on, and a kind is that less the geometry.
        self._by_form: dict[tuple[Any, ...], Template] = {}
        self._by_kind: dict[tuple[Any, ...], Template] = {}

    def dump(self, root: Any) -> bytes:
        """The whole pickle of `root`."""
        self.write(root)
        return b"".join((op.HEADER, self.out, op.STOP))

    def write(self, root: Any) -> None:
        """Add to `out` the opcodes that put `root` on the stack.

        A call costs more than most values do, so the commonest are written right in the loop.
        """
        out, memo, writers, other = self.out, self.memo, _WRITERS, Emitter._other
        written, keep_alive = memo.by_identity, memo.alive.append
        pack, pack_16 = op.WITH_U32, op.WITH_U16
        gets, puts, short_memo = op.SHORT_GETS, op.SHORT_PUTS, op.SHORT_MEMO
        # The container that is being written, its members to come, and what follows them.
        owner, members, closing = root, iter((root,)), b""
        stack: list[tuple[Any, Members, bytes]] = []
        value = root
        try:
            while True:
                for value in members:
                    kind = type(value)
                    if kind is int and 0 <= value < 1 << 16:
                        out += op.BYTE_SIZED[value] if value < 256 else pack_16(op.BININT2, value)
                        continue
                    identity = id(value)
                    if identity in written:
                        index = written[identity]
                        out += gets[index] if index < short_memo else pack(op.LONG_BINGET, index)
                    elif kind is str and len(value) < _MAX_SHORT_TEXT:
                        written[identity] = index = memo.count
                        memo.count = index + 1
                        keep_alive(value)
                        encoded = value.encode("utf-8", "surrogatepass")
                        out += _TEXT_HEADS[len(encoded)]
                        out += encoded
                        out += puts[index] if index < short_memo else pack(op.LONG_BINPUT, index)
                    elif kind is dict and len(value) < _BATCH:
                        written[identity] = index = memo.count
                        memo.count = index + 1
                        keep_alive(value)
                        out += op.EMPTY_DICT
                        out += puts[index] if index < short_memo else pack(op.LONG_BINPUT, index)
                        if not value:
                            continue
                        stack.append((owner, members, closing))
                        owner, items = value, [*value.items()]
                        if len(items) == 1:
                            members, closing = iter(items[0]), op.SETITEM
                        else:
                            out += op.MARK
                            members, closing = chain.from_iterable(items), op.SETITEMS
                        break
                    else:
                        inner = writers.get(kind, other)(self, value)
                        if inner is not None:
                            stack.append((owner, members, closing))
                            owner, members, closing = value, inner, b""
                            break
                else:
                    if not stack:
                        return
                    out += closing
                    value = owner
                    owner, members, closing = stack.pop()
        except Error as error:
            suspects = [value, owner, *(outer for outer, _, _ in reversed(stack))]
            raise error.at(place=place_of(root, suspects)) from None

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
        self.out += op.EMPTY_DICT + self.memo.put_object(table)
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
            if _is_run_of_numbers(batch):
                self.out += op.numbers(tuple(batch))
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
        if Opaque.kwargs(value):
            raise UnsupportedError(
                f"protocol 2 cannot pass keywords to {quote(Opaque.name(value))}",
                advice=Advice(
                    "leave it out of allow_globals, and pass drop_foreign=True for its data",
                    "leave it out of --allow-global, and pass --drop-foreign for its data",
                ),
            )
        self._begin(value)
        yield value._callee
        outer = self._origins
        if value._origins is not None and value._global not in SAFE:
            self._origins = value._origins
        yield tuple(Opaque.args(value))
        self.out += op.NEWOBJ if value._making == "new" else op.REDUCE
        self._end(value)
        yield from self._batches(list(Opaque.list_items(value) or ()), 1, exact=False)
        pairs = chain.from_iterable((Opaque.dict_items(value) or {}).items())
        yield from self._batches(list(pairs), 2, exact=False)
        if value._has_state or Opaque.state(value) is not None:
            yield Opaque.state(value)
            self.out += op.BUILD
        self._origins = outer

    def _as_it_came(self, value: Any) -> Members | None:
        """Inside a foreign object, a numpy value from the file stays one: its class expects it."""
        form = None if self._origins is None else self._origins.form_of(value)
        return None if form is None else self._standing_for(form, value)

    def _standing_for(self, form: Any, value: Any) -> Members:
        yield form
        self.memo.alias_object(value, form)

    def _global(self, name: Global) -> None:
        index = self.memo.by_value.get(name)
        if index is not None:
            self.out += op.get(index)
            return
        if name in _SAFE_SPELLINGS:
            self.out += _SAFE_SPELLINGS[name] + self.memo.put_value(name)
            return
        # Allowing a class allows the numpy values and builtins that ptfmt rebuilt inside it.
        rebuilt = self._origins is not None and (name in CONSTANTS or bool(builder_for(name)))
        if str(name) not in self._allowed and not rebuilt:
            raise UnsupportedError(
                f"it needs {quote(str(name))}, which torch.load(weights_only=True) refuses",
                advice=Advice(
                    f"remove it, or pass allow_globals=[{quote(str(name))}], {_OR_DROP}",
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
        self.out += _spelling(name) + self.memo.put_value(name)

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
        form = array.dtype, array.shape, array.strides
        template = self._by_form.get(form)
        if template is None and array.dtype.kind in "USTO":
            raise UnsupportedError(
                "torch has no dtype for strings or objects", advice=f"use .tolist(), {_OR_DROP}"
            )
        if template is None and not is_flat(array):
            return self._call(reduce_array(array), array)
        view = lay_out(array)[0] if template is None else template.view
        key = self.keys.key_for_array(array, form, view, array)
        if template is None or key < len(self.memo.storage_keys):
            self._plain_tensor(array, form, view, key)
        else:
            self.out += template.spell(array, key, self.memo)
        return None

    def _tensor(self, tensor: Tensor) -> Members | None:
        if self._replacements and id(tensor) in self._replacements:
            return self._standing_for(self._replacements[id(tensor)], tensor)
        view, storage = tensor._view, tensor.storage
        if not _is_plain(tensor):
            return self._call(reduce_tensor(tensor, COMMON.tensor_reducers[Tensor]), tensor)
        requires_grad, is_parameter = bool(tensor.requires_grad), bool(tensor.is_parameter)
        if requires_grad:
            check_differentiable(view.dtype)
        form = view, storage.nbytes, storage.device, requires_grad, is_parameter
        template = self._by_form.get(form)
        key = self.keys.key_for_view(tensor, storage, view, view.dtype)
        if template is None or key < len(self.memo.storage_keys):
            self._plain_tensor(tensor, form, view, key, storage, requires_grad, is_parameter)
        else:
            self.out += template.spell(tensor, key, self.memo)
        return None

    def _plain_tensor(
        self,
        value: Tensor | Array,
        form: tuple[Any, ...],
        view: View,
        key: int,
        storage: Storage | None = None,
        requires_grad: bool = False,
        is_parameter: bool = False,
    ) -> None:
        """Write a tensor for which no template is ready, and make one for `form` if possible."""
        out, memo = self.out, self.memo
        start, first, is_new = len(out), memo.count, key == len(memo.storage_keys)
        size = self._storage_size(key, view.dtype)
        device = "cpu" if storage is None else storage.device
        kind = view.dtype, device, requires_grad, is_parameter
        if is_new and view.shape and kind in self._by_kind:
            template = self._by_form[form] = self._by_kind[kind].reshaped(view, size)
            out += template.spell(value, key, memo)
            return
        ends = self._spell_tensor(view, key, storage, requires_grad, is_parameter)
        out += memo.put_object(value)
        ends.append(len(out))
        # Any further memo entry is a global's first use, which the next tensor will not repeat.
        if is_new and first >= op.SHORT_MEMO and memo.count == first + len(ends):
            self._by_form[form] = Template.cut(view, size, key, out, start, ends)
            if view.shape:
                self._by_kind[kind] = self._by_form[form]

    def _spell_tensor(
        self, view: View, key: int, storage: Storage | None, requires_grad: bool, is_parameter: bool
    ) -> list[int]:
        """Write what the reducer would give. Gives where in `out` each of its own PUTs ends."""
        out, memo, dtype = self.out, self.memo, view.dtype
        flag = op.NEWTRUE if requires_grad else op.NEWFALSE
        if is_parameter:
            self._global(PLAIN_PARAMETER)
        self._global(TENSOR_V2 if dtype._storage_class else TENSOR_V3)
        out += op.MARK
        ends = self._storage_id(storage, key, dtype)

        def put(opcodes: bytes) -> None:
            out.extend(opcodes + memo.put())
            ends.append(len(out))

        out += op.integer(view.offset)
        if view.shape:
            put(op.counts(view.shape))
            put(op.counts(view.stride))
        else:
            out += 2 * op.EMPTY_TUPLE
        out += op.NEWFALSE if is_parameter else flag
        self._global(ORDERED_DICT)  # for the backward hooks
        put(op.EMPTY_TUPLE + op.REDUCE)
        if not dtype._storage_class:
            self._global(Global("torch", dtype.name))
        put(op.TUPLE)
        if is_parameter:
            put(op.REDUCE)
            out += flag
            self._global(ORDERED_DICT)
            put(op.EMPTY_TUPLE + op.REDUCE)
            put(op.SHORT_TUPLES[3])
        out += op.REDUCE
        return ends

    def _storage(self, storage: Storage) -> None:
        self._persistent_id(StorageOf(storage, storage.dtype))

    def _persistent_id(self, reference: StorageOf) -> None:
        tensor_like, dtype = reference
        key = self.keys.key_for(tensor_like, dtype)
        self.memo.keep_alive(tensor_like)
        storage = tensor_like.storage if isinstance(tensor_like, Tensor) else tensor_like
        self._storage_id(storage if isinstance(storage, Storage) else None, key, dtype)

    def _storage_id(self, storage: Storage | None, key: int, dtype: DType | None) -> list[int]:
        """`storage` is None for an array. Gives where in `out` each of the id's own PUTs ends."""
        out, memo = self.out, self.memo
        tag, device = ("storage", "cpu") if storage is None else (storage._tag, storage.device)
        ends = []
        out += op.MARK
        self._literal(tag)
        self._global(storage_class(dtype))
        if key < len(memo.storage_keys):
            out += op.get(memo.storage_keys[key])
        else:
            out += op.text(str(key)) + memo.put_storage_key()
            ends.append(len(out))
        if device in _SHARED_LOCATIONS:
            self._literal(device)
        else:
            out += op.text(device) + memo.put()
            ends.append(len(out))
        out += op.integer(self._storage_size(key, dtype)) + op.TUPLE + memo.put()
        ends.append(len(out))
        out += op.BINPERSID
        return ends

    def _storage_size(self, key: int, dtype: DType | None) -> int:
        """In elements if the storage's class is typed, and otherwise in bytes."""
        nbytes = self.keys.sizes[key]
        return nbytes // dtype.itemsize if dtype is not None and dtype._storage_class else nbytes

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
        if self._replacements and id(value) in self._replacements:
            return self._standing_for(self._replacements[id(value)], value)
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


def _is_run_of_numbers(batch: Sequence[Any]) -> bool:
    """Whether they can be written at once. An integer that is too long is left to be refused."""
    if len(batch) < _MIN_RUN or type(batch[0]) not in _NUMBERS:
        return False
    kinds = set(map(type, batch))
    if int not in kinds:
        return kinds <= _NUMBERS
    integers = batch if len(kinds) == 1 else [value for value in batch if type(value) is int]
    return kinds <= _NUMBERS and max(map(int.bit_length, integers)) <= _MAX_INT_BITS


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is pickled as no more than a view of a storage, perhaps in a Parameter."""
    return not (
        tensor._attrs
        or tensor._empty_state
        or tensor._custom_state is not None
        or tensor._class is not None
        or tensor._conj
        or tensor._neg
        or tensor._host_copy_of
        or (tensor.requires_grad and flag_comes_later(tensor._dtype, not tensor.is_parameter))
        or tensor.storage.device == "meta"
    )


def _spelling(name: Global) -> bytes:
    """Protocol 2 uses the names of Python 2."""
    module = REVERSE_IMPORT_MAPPING.get(name.module, name.module)
    module, qualname = REVERSE_NAME_MAPPING.get(name, (module, name.qualname))
    return op.GLOBAL + f"{module}\n{qualname}\n".encode()


_SAFE_SPELLINGS = {name: _spelling(name) for name in SAFE}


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
    return f"{_conversion(value)}, {_OR_DROP}"


def _conversion(value: Any) -> str:
    if isinstance(value, Enum):  # str() of a member gives its name, even if it is a string.
        return "pass its .value"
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
