"""What a family of values is made of: builders, reducers, and the table that holds them.

A *builder* is ptfmt's own function that stands in for calling a global. A *reducer* is its
inverse, and says which call would make a value. They are written in pairs, in one module for each
family. Each such module exports a `FAMILY`, and `registry` joins those.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol, TypeVar

from ..._dtypes import Array, DType
from ..._errors import CorruptError
from ..._limits import Budget, Limits
from ..._opaque import Global, Making, Opaque, Origins
from ..._storage.storage import Storage
from ..._tensors.base import BaseTensor
from ..._tensors.dense import Tensor
from ..._text import quote

Args = tuple[Any, ...]

ITEM_COST = 64  # about the bytes, and the time, that one item of a copied container takes


# Building


class BuildContext(Protocol):
    """What a builder may ask of the unpickler. `read.context.Context` provides it."""

    budget: Budget
    limits: Limits
    lossless: bool
    origins: Origins
    check_keys: Callable[..., None]
    lost_storage: Callable[[int, CorruptError], Storage] | None

    def call(self, callee: Any, args: Any, making: Making = "call") -> Any: ...

    def stateful_builder(self, name: Global) -> StatefulBuilder | None: ...

    def note_foreign(self, name: Global) -> None: ...

    def list_foreign(self, name: Global) -> None: ...

    def read_nested(self, data: bytes) -> Any: ...

    def charge_copy(self, items: Collection[Any]) -> None: ...


Builder = Callable[[BuildContext, Args], Any]

StatefulBuilder = Callable[[BuildContext, Args, Any], BaseTensor]
"""For a tensor that has some of its data in its state, which comes as the third argument."""


class Pending:
    """What a builder returns for an object that only its BUILD state completes."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish: Callable[[Any], Any] | None = finish  # None once it has run
        self.value: Any = None


class BadArguments(Exception):
    """Raised by a builder, and reworded by `Context.call`, which knows the global's name."""


class Declined(Exception):
    """Raised by a builder for a form of its call that it does not know. The call stays inert."""


def expect(args: Args, *kinds: Any, optional: int = 0) -> Args:
    """Check a builder's arguments, and give them with None for the optional ones left out.

    Each of `kinds` is an exact type, a tuple of exact types, or `object` for anything.
    """
    missing = len(kinds) - len(args)
    if not 0 <= missing <= optional:
        raise BadArguments(f"is given {len(args)} arguments, but takes {len(kinds)}")
    number = 0
    for value in args:  # This runs for every call, and `zip` would take as long as all the rest.
        found, kind = type(value), kinds[number]
        number += 1  # noqa: SIM113
        if not (found is kind or kind is object or (type(kind) is tuple and found in kind)):
            wanted = kind[0] if type(kind) is tuple else kind
            raise BadArguments(
                f"needs a {wanted.__name__} as argument {number}, not {quote(value)}"
            )
    return args + (None,) * missing if missing else args


def inert(context: BuildContext, name: Global, args: Args, state: Any = None) -> Opaque:
    """The Opaque that a call and its state would be if they had no builder."""
    context.note_foreign(name)
    made = Opaque(name)._called("call", args)
    made.state = state
    made._has_state = state is not None
    made._origins = context.origins
    return made


# Reducing


class Call(NamedTuple):
    """What a reducer returns. Strings and tuples in `args` must be fresh where torch's are."""

    function: Global | Opaque
    args: Args


class StorageOf(NamedTuple):
    """In a reducer's result: the persistent id of `tensor_like`'s storage, seen as `dtype`."""

    tensor_like: Tensor | Array | Storage
    dtype: DType | None


Reducer = Callable[[Any], Call | Global]


class TensorReducer(NamedTuple):
    """How one kind of tensor is written, without what `tensors.reduce_tensor` wraps it in."""

    call: Callable[[Any, bool], Call]  # takes the tensor and the `requires_grad` to write
    state: Callable[[Any], dict[str, Any]] | None  # the inverse of a `StatefulBuilder`


# The table

_B = TypeVar("_B", bound=Builder)
_S = TypeVar("_S", bound=StatefulBuilder)
_R = TypeVar("_R", bound=Reducer)
_T = TypeVar("_T", bound=Callable[[Any, bool], Call])


class Family:
    """Builders by the global that they stand in for, and reducers by exact type."""

    def __init__(self, *parts: Family) -> None:
        """An empty table, or one with all the entries of `parts`."""
        self.builders: dict[Global, Builder] = {}
        self.stateful_builders: dict[Global, StatefulBuilder] = {}
        self.reducers: dict[type, Reducer] = {}
        self.tensor_reducers: dict[type, TensorReducer] = {}
        for part in parts:
            self.builders.update(part.builders)
            self.stateful_builders.update(part.stateful_builders)
            self.reducers.update(part.reducers)
            self.tensor_reducers.update(part.tensor_reducers)

    def builds(self, *names: Global) -> Callable[[_B], _B]:
        return _entering(self.builders, names)

    def builds_with_state(self, *names: Global) -> Callable[[_S], _S]:
        return _entering(self.stateful_builders, names)

    def reduces(self, *kinds: type) -> Callable[[_R], _R]:
        return _entering(self.reducers, kinds)

    def reduces_tensor(
        self, *kinds: type, state: Callable[[Any], dict[str, Any]] | None = None
    ) -> Callable[[_T], _T]:
        def enter(call: _T) -> _T:
            self.tensor_reducers.update(dict.fromkeys(kinds, TensorReducer(call, state)))
            return call

        return enter


def _entering(table: dict[Any, Any], keys: Collection[Any]) -> Callable[[Any], Any]:
    """A decorator that enters its function in `table` under each of `keys`."""

    def enter(function: Any) -> Any:
        table.update(dict.fromkeys(keys, function))
        return function

    return enter
