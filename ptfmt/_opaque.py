"""Objects of foreign classes, held as inert data, and how they read as plain values.

A tensor's subclass is an Opaque too, so nothing here knows about tensors.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import MethodType
from typing import Any, Generic, Literal, NamedTuple, TypeVar, overload

import numpy as np

from ._errors import UnsupportedError
from ._text import escape, quote
from ._values import DICTS, SETS

_T = TypeVar("_T")

Making = Literal["reference", "call", "new"]

MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""Where an `nn.Module` keeps its members, in the order of its `state_dict`."""


class Global(NamedTuple):
    """The name of a class, function or constant. It is only ever compared, never imported."""

    module: str
    qualname: str

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}"

    @staticmethod
    def named(name: object) -> Global:
        if isinstance(name, str) and "." in name and all(map(str.isidentifier, name.split("."))):
            return Global(*name.rsplit(".", 1))
        raise UnsupportedError(f"{quote(name)} is not a name such as 'package.module.Class'")


GETATTR = Global("builtins", "getattr")

# Packages whose classes only wrap a container or a value, and the fields that can hold it.
_WRAPPED_IN = {
    "omegaconf": ("_content", "_val", "content", "val"),  # the last two before omegaconf 2
    "ml_collections": ("_fields",),
    "collections": ("data",),  # UserDict and UserList
}
# The arguments of these are a factory and a greatest length, not what they hold.
_EMPTY_WITHOUT_ITEMS: dict[Global, type[dict[Any, Any] | list[Any]]] = {
    Global("collections", "defaultdict"): dict,
    Global("collections", "deque"): list,
}
TENSORDICT = Global("tensordict._td", "TensorDict")
# These are pickled as a call on their fields, and the next as one on the module that was compiled.
_CALLED_ON_FIELDS = (
    TENSORDICT,
    Global("torch.fx.graph_module", "reduce_graph_module"),
    Global("torch.fx.graph_module", "reduce_package_graph_module"),
)
COMPILED = Global("torch._dynamo.eval_frame", "OptimizedModule")
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.api.ShardedTensor"
_ARRAY_MAKERS = ("_reconstruct", "_frombuffer", "_mareconstruct", "_mrreconstruct")
_NOTHING = object()
_MAPPING_METHODS = ("keys", "values", "items", "get")
_KEYS_IN_REPR = 6
_MAX_ATTRIBUTE_LENGTH = 256
_MAX_PATH_PARTS = 64
_MAX_PATH_LENGTH = 4096


class Declaration(NamedTuple):
    """What the code in a TorchScript archive says of a class. Early code lists no buffers."""

    is_module: bool
    parameters: frozenset[str]
    buffers: frozenset[str] | None


class _Attribute(Generic[_T]):
    """An attribute of `Opaque` itself, whose name a file may give to a field too.

    `obj.name` then raises. `Opaque.name(obj)` never does, so that is how ptfmt reads it.
    """

    def __init__(self, read: Callable[..., _T]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __call__(self, obj: Opaque, *args: Any) -> _T:
        return self._read(obj, *args)

    @overload
    def __get__(self: _Self, obj: None, owner: type) -> _Self: ...
    @overload
    def __get__(self, obj: Opaque, owner: type) -> _T: ...
    def __get__(self, obj: Opaque | None, owner: type) -> Any:
        if obj is None:
            return self
        self._refuse_ambiguity(obj, f"ptfmt.Opaque.{self.name}(obj)")
        return self(obj)

    def __set__(self, obj: Opaque, value: _T) -> None:
        raise _assigned_as_item(self.name)

    def _refuse_ambiguity(self, obj: Opaque, own_spelling: str) -> None:
        # This is no AttributeError, which `getattr` and `hasattr` would take for a missing field.
        if any(self.name in table for table in obj._tables()):
            raise UnsupportedError(
                f".{self.name} is both a field of this {escape(Opaque.name(obj))} and an "
                "attribute of every Opaque",
                advice=f"write obj[{self.name!r}] for the field, or {own_spelling} for the other",
            )


def _assigned_as_item(name: str) -> UnsupportedError:
    return UnsupportedError(f"a field called {name!r} is assigned only as an item: obj[{name!r}]")


_Self = TypeVar("_Self", bound=_Attribute[Any])


class _Part(_Attribute[_T]):
    """A part of how an object was pickled."""

    def __init__(self, default: _T) -> None:
        self._default = default

    def __call__(self, obj: Opaque, *args: Any) -> _T:
        part: _T = obj.__dict__.get(self.name, self._default)
        return part

    def set(self, obj: Opaque, value: _T) -> None:
        obj.__dict__[self.name] = value

    def __set__(self, obj: Opaque, value: _T) -> None:
        self._refuse_ambiguity(obj, f"ptfmt.Opaque.{self.name}.set(obj, value)")
        self.set(obj, value)


class _Method(_Attribute[Any]):
    def __get__(self, obj: Opaque | None, owner: type) -> Any:
        if obj is None:
            return self._read
        if self.name in _MAPPING_METHODS and not isinstance(obj._contents(), Mapping):
            raise AttributeError(self.name)  # `dict` takes whatever has `keys` for a mapping.
        self._refuse_ambiguity(obj, f"ptfmt.Opaque.{self.name}(obj)")
        return MethodType(self._read, obj)


class Opaque:
    """An object of a class that ptfmt does not know, or such a class or function itself.

    `name` is the class or function, `args` and `kwargs` are what it would have been called with,
    `state` is what would have been set on the result, and `list_items` and `dict_items` are
    what would have been put into it.

    What it holds reads as attributes and as items, so `args.lr` and `cfg["model"]["depth"]`
    work, and can be assigned to. Where a field has the name of one of these attributes, or of a
    method, the attribute raises: `obj["name"]` is the field, and `Opaque.name(obj)` the class.
    """

    args: _Part[tuple[Any, ...]] = _Part(())
    kwargs: _Part[dict[str, Any] | None] = _Part(None)
    state: _Part[Any] = _Part(None)
    list_items: _Part[list[Any] | None] = _Part(None)
    dict_items: _Part[dict[Any, Any] | None] = _Part(None)

    _making: Making = "reference"
    _callee: Opaque | None = None  # what was called to make this
    _has_state: bool = False  # None is a state too
    _origins: Origins | None = None  # of the numpy values in the same file
    _declaration: Declaration | None = None  # of a class of TorchScript's

    _global: Global

    def __init__(self, name: str | Global) -> None:
        """A reference to the class or function with that dotted name."""
        vars(self)["_global"] = name if isinstance(name, Global) else Global.named(name)

    @_Attribute
    def name(self) -> str:
        # Protocol 2 spells a nested class as getattr(Outer, "Inner").
        inner: list[str] = []
        owner = self._callee if self._callee is not None and self._callee._is_lookup else self
        while owner._is_lookup and owner is not self:
            owner, attribute = Opaque.args(owner)
            inner.append(attribute)
        return ".".join([str(owner._global), *reversed(inner)])

    @_Method
    def to_plain(self) -> Any:
        """A copy of what this holds as dicts, lists and plain values, all the way down.

        An enum gives its value, a path its text and a class its name. Tensors are not copied,
        and an object with no such reading stays an `Opaque`.
        """
        return _to_plain(self)

    @_Method
    def keys(self) -> Any:
        return self._as_dict().keys()

    @_Method
    def values(self) -> Any:
        return self._as_dict().values()

    @_Method
    def items(self) -> Any:
        return self._as_dict().items()

    @_Method
    def get(self, key: Any, default: Any = None) -> Any:
        return self._as_dict().get(key, default)

    def _as_dict(self) -> dict[Any, Any]:
        return {key: self[key] for key in self}

    def _called(self, making: Making, args: tuple[Any, ...]) -> Opaque:
        # A file can ask for this with every fourth byte, so it avoids the slow `__setattr__`.
        result = object.__new__(Opaque)
        own = result.__dict__
        own["_global"] = self._global
        own["_making"] = making
        own["_callee"] = self
        own["args"] = args
        return result

    @property
    def _is_lookup(self) -> bool:
        """Whether this stands for an attribute of another Opaque."""
        if self._global != GETATTR or self._callee is None or self._callee._callee is not None:
            return False
        args = Opaque.args(self)
        if len(args) != 2 or tuple(map(type, args)) != (Opaque, str):
            return False
        return len(args[1]) <= _MAX_ATTRIBUTE_LENGTH

    def _fields(self) -> Mapping[Any, Any]:
        """The attributes that the state stands for, if it has one of the usual shapes."""
        state = Opaque.state(self)
        if isinstance(state, dict):
            return state
        slotted = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
        if slotted and (state[0] is None or isinstance(state[0], dict)):
            return ChainMap(state[1], state[0] or {})
        if not self._has_fields_in_args:
            return {}
        first = Opaque.args(self)[0]
        return {"_orig_mod": first} if self._global == COMPILED else first

    @property
    def _has_fields_in_args(self) -> bool:
        """Whether the first argument stands for the state."""
        args = Opaque.args(self)
        if not args or Opaque.state(self) is not None:
            return False
        is_table = self._global in _CALLED_ON_FIELDS and type(args[0]) is dict
        return is_table or self._global == COMPILED

    def _wrapped(self) -> Any:
        fields = self._fields()
        for field in _WRAPPED_IN.get(self._global.module.partition(".")[0], ()):
            if field in fields:
                return fields[field]
        state = Opaque.state(self)
        if self._global.qualname == "_reconstruct" and type(state) is tuple and len(state) == 5:
            return state[4] if type(state[4]) is list else _NOTHING  # numpy's array of objects
        return _NOTHING

    def _contents(self) -> Mapping[Any, Any] | Sequence[Any]:
        """What iterating goes over: the items if there are any, or the fields, or the arguments."""
        for items in (Opaque.dict_items(self), Opaque.list_items(self), self._wrapped()):
            if isinstance(items, (dict, list)):
                return items
        if self._global in _EMPTY_WITHOUT_ITEMS:
            given = [
                arg for arg in Opaque.args(self)[:1] if type(arg) is list
            ]  # a deque of Python 2
            return given[0] if given else _EMPTY_WITHOUT_ITEMS[self._global]()
        return self._fields() or Opaque.args(self) or {}

    def _tables(self) -> Iterator[Mapping[Any, Any]]:
        """Everywhere that a name is looked up, first place first."""
        contents, fields = self._contents(), self._fields()
        for table in (contents, fields, *map(fields.get, MODULE_TABLES)):
            if isinstance(table, Mapping):
                yield table

    def __getattr__(self, name: str) -> Any:
        # Special names are how numpy, copy and IPython probe an object: a file must not answer.
        if name.startswith(("__", "_repr_", "_ipython_")) or name == "_global":
            raise AttributeError(name)
        for table in self._tables():
            if name in table:
                return unwrapped(table[name])
        raise AttributeError(f"this {escape(Opaque.name(self))} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """What reads as an attribute is assigned as one, or the change would not be saved."""
        if name in _OWN_FIELDS:
            object.__setattr__(self, name, value)
        elif hasattr(Opaque, name):
            raise _assigned_as_item(name)
        else:
            self[name] = value

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._wrapped() is not _NOTHING:
            raise UnsupportedError(
                f"a {escape(Opaque.name(self))} keeps its values in objects of its own; "
                "change its .state, or use .to_plain()"
            )
        list_items, dict_items = Opaque.list_items(self), Opaque.dict_items(self)
        if list_items is not None and not isinstance(key, str):
            list_items[key] = value
            return
        tables: list[Any] = [table for table in self._tables() if key in table]
        if not tables and dict_items is not None:
            tables = [dict_items]
        elif not tables and self._fields() and isinstance(key, str):
            tables = [self._fields()]
        if not tables:
            raise UnsupportedError(
                f"this {escape(Opaque.name(self))} has no table of fields; "
                "change its .args or .state"
            )
        for table in tables:  # a dict whose items read as attributes has them twice
            table[key] = value

    def __getitem__(self, key: Any) -> Any:
        contents = self._contents()
        if isinstance(key, slice) and not isinstance(contents, Mapping):
            return list(map(unwrapped, contents[key]))
        if isinstance(key, str):
            for table in self._tables():
                if key in table:
                    return unwrapped(table[key])
            raise KeyError(key)
        return unwrapped(contents[key])

    def __contains__(self, key: Any) -> bool:
        contents = self._contents()
        return key in (contents if isinstance(contents, Mapping) else map(unwrapped, contents))

    def __iter__(self) -> Iterator[Any]:
        return map(unwrapped, self._contents())

    def __len__(self) -> int:
        return len(self._contents())

    def __bool__(self) -> bool:
        return True  # as for any object whose class says nothing else

    def __dir__(self) -> list[str]:
        names = (key for table in self._tables() for key in table if type(key) is str)
        return [*super().__dir__(), *filter(str.isidentifier, names)]

    def __repr__(self) -> str:
        if self._making == "reference":
            return f"<Opaque reference to {escape(Opaque.name(self))}>"
        contents = self._contents()
        shown = [quote(unwrapped(item)) for item in islice(contents, _KEYS_IN_REPR)]
        if len(contents) > _KEYS_IN_REPR:
            shown.append("...")
        opening, closing = "{}" if isinstance(contents, Mapping) else "()"
        inside = f" {opening}{', '.join(shown)}{closing}" if shown else ""
        return f"<Opaque {escape(Opaque.name(self))}{inside}>"


_OWN_FIELDS = frozenset(Opaque.__annotations__)

CONTAINERS = DICTS | SETS | {list, tuple, Opaque}


def fields_of(value: Any) -> Any:
    """The attributes of an `Opaque`. Any other value has none."""
    return value._fields() if type(value) is Opaque else {}


def unwrapped(value: Any) -> Any:
    """The value that a leaf of a config stands for. Anything else is given back."""
    if type(value) is Opaque:
        inner = value._wrapped()
        is_leaf = "_val" in value._fields() or "val" in value._fields()
        if inner is not _NOTHING and (is_leaf or not isinstance(inner, (dict, list))):
            return inner
    return value


def is_pickled_array(value: Any) -> bool:
    """Whether it is a numpy array that stayed inert: masked, of objects or of long doubles."""
    if type(value) is not Opaque or value._making == "reference":
        return False
    module, qualname = value._global
    return module.startswith("numpy.") and qualname in _ARRAY_MAKERS


def _to_plain(root: Any) -> Any:
    """A copy of `root` without Opaques. Sharing and cycles are kept, and depth costs no stack."""
    copies: dict[int, Any] = {}
    unfilled: list[tuple[Any, Any]] = []

    def convert(value: Any) -> Any:
        value = unwrapped(value)
        if id(value) not in copies:
            plain = plain_contents(value) if type(value) is Opaque else value
            copy = _empty_copy(plain)
            if copy is not plain:
                unfilled.append((plain, copy))
            copies[id(value)] = copy
        return copies[id(value)]

    result = convert(root)
    while unfilled:
        source, copy = unfilled.pop()
        if type(copy) is list:
            copy += map(convert, source)
            continue
        for key, value in source.items():
            label = simple_value(key)
            if label in source or label in copy:  # another key reads the same
                label = key
            copy[label] = convert(value)
    return result


def simple_value(value: Any) -> Any:
    """The text or number that an enum, a path or the like stands for, or else `value` itself."""
    if type(value) is not Opaque:
        return value
    args = Opaque.args(value)
    if value._making == "reference":
        return Opaque.name(value)
    if value._is_lookup and args[0]._making == "reference":  # an enum, in some Pythons
        return args[1]
    if Opaque.state(value) is not None or Opaque.list_items(value) or Opaque.dict_items(value):
        return value
    if value._global.module in ("pathlib", "pathlib._local") and _is_path(args):
        from pathlib import PurePosixPath, PureWindowsPath  # It is slow to import.

        flavour = PureWindowsPath if "Windows" in value._global.qualname else PurePosixPath
        return str(flavour(*args))
    if len(args) == 1 and (type(args[0]) is str or _is_small_number(args[0])):
        return args[0]
    return value


def _is_path(parts: tuple[Any, ...]) -> bool:
    is_text = len(parts) <= _MAX_PATH_PARTS and all(type(part) is str for part in parts)
    return is_text and sum(map(len, parts)) <= _MAX_PATH_LENGTH


def _is_small_number(value: Any) -> bool:
    """Large integers could be chosen to collide as keys."""
    return type(value) is float or (type(value) is int and value.bit_length() < 64)


def plain_contents(value: Opaque) -> Any:
    """The simple value, table or sequence that an object stands for, or else the object."""
    simple = simple_value(value)
    if simple is not value:
        return simple
    contents = value._contents()
    if contents is Opaque.args(
        value
    ):  # a named tuple's fields, or else what some function was given
        return contents if value._making == "new" and Opaque.state(value) is None else value
    if contents or Opaque.state(value) is None or value._fields():
        return contents
    return value  # its state has none of the usual shapes, and would be lost


def _empty_copy(value: Any) -> Any:
    """The dict or list to fill in the place of `value`, or `value` if it stays as it is."""
    if type(value) in DICTS or (type(value) is not Opaque and isinstance(value, Mapping)):
        return {}
    holds_more = type(value) is tuple and not CONTAINERS.isdisjoint(map(type, value))
    return [] if type(value) is list or holds_more else value


_Origin = tuple[Any, Global, tuple[Any, ...], Any]  # a value, and the call and state that made it


class Origins:
    """How a file's numpy values were pickled, kept for the foreign objects that hold them.

    On its own, an array is saved as a tensor and a numpy scalar as a number. Inside a foreign
    object they belong to that object's class, which would break on anything else. So there they
    are written as they came.
    """

    def __init__(self, entries: list[_Origin] | None = None) -> None:
        # An entry holds its value, so that the id is not given to another.
        self._entries = {id(entry[0]): entry for entry in entries or ()}

    def add(self, value: Any, maker: Global, args: tuple[Any, ...], state: Any = None) -> None:
        """An array's state ends with its dtype and order: the data is left out."""
        self._entries.setdefault(id(value), (value, maker, args, state))

    def form_of(self, value: Any) -> Opaque | None:
        """What to pickle in the place of `value`, if it was read from this file."""
        if id(value) not in self._entries:
            return None
        _, maker, args, state = self._entries[id(value)]
        if isinstance(value, np.ndarray):
            dtype, is_fortran = state[-2:]
            state += (value.astype(dtype, copy=False).tobytes("F" if is_fortran else "C"),)
        form = Opaque(maker)._called("call", args)
        Opaque.state.set(form, state)
        return form

    def __reduce__(self) -> tuple[Any, ...]:
        return Origins, (list(self._entries.values()),)
