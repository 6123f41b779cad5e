"""What the pickles of one file share while they are read, and the checks that builders use."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ...errors import CorruptError, UnsupportedError
from ...limits import Budget
from ...opaque import Global, Making, Opaque, Origins
from ...text import quote
from ..globals.known import BUILDERS, INERT, SAFE, look_up
from .hashing import KeyGuard

ITEM_COST = 64  # about the bytes, and the time, that one item of a copied container takes
_DEEPEST_CALL = 8  # some builders apply a function that is their argument


class Context:
    """The budget and the policy for one call."""

    def __init__(self, budget: Budget, *, weights_only: bool, lossless: bool) -> None:
        self.budget = budget
        self.limits = budget.limits
        self.weights_only = weights_only
        self.lossless = lossless  # keep what is needed only to write the same bytes again
        self.foreign: dict[str, None] = {}  # names, in order of first use
        self.origins = Origins()
        self.check_keys = KeyGuard(budget).check
        self._inert: set[Global] = set()  # names whose calls were already let through
        self._calls = 0  # builders that are running

    def note_foreign(self, name: Global) -> None:
        """Record that an Opaque of this name is in the result, unless the caller forbade it."""
        if name in SAFE:
            return
        if self.weights_only:
            raise UnsupportedError(
                f"the file uses {quote(str(name))}, which weights_only=True refuses; without "
                "that argument it loads as inert data, and still nothing is run"
            )
        self.list_foreign(name)

    def list_foreign(self, name: Global) -> None:
        """Record a name that `save` will want in `allow_globals`."""
        text = str(name)
        if text not in self.foreign:
            # A protocol 4 pickle can pair any two strings into a new name with five bytes.
            self.budget.repeat(4 * len(text), "listing foreign names")
            self.foreign[text] = None

    def call(self, callee: Any, args: Any, making: Making = "call") -> Any:
        """What stands for `callee(*args)`: a builder's result, or an Opaque."""
        if type(callee) is not Opaque:
            raise CorruptError(f"the pickle calls {quote(callee)}, which is not callable")
        if type(args) is not tuple:
            raise CorruptError(f"the arguments of {callee.name} are {quote(args)}, not a tuple")
        if callee._making == "reference" and callee._global not in self._inert:
            name = callee._global
            builder = look_up(BUILDERS, name)
            if builder is not None:
                if self._calls == _DEEPEST_CALL:
                    raise CorruptError(f"{name} is wrapped in more calls than any pickler makes")
                self._calls += 1
                try:
                    return builder(self, args)
                except BadArguments as error:
                    raise CorruptError(f"{name} {error}") from None
                finally:
                    self._calls -= 1
            if name in SAFE and name not in INERT:
                raise UnsupportedError(f"the pickle calls {name}, which no checkpoint does")
            self.note_foreign(name)
            self._inert.add(name)
        made = callee._called(making, args)
        object.__setattr__(made, "_origins", self.origins)  # its own is slow
        return made

    def read_nested(self, data: bytes) -> Any:
        """The structure saved in a whole checkpoint that a pickle holds as bytes."""
        raise UnsupportedError("a checkpoint cannot be nested here")

    def charge_copy(self, items: Collection[Any]) -> None:
        self.budget.repeat(ITEM_COST * len(items), "copying containers")


class Pending:
    """What a builder returns for an object that only its BUILD state completes."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish: Callable[[Any], Any] | None = finish  # None once it has run
        self.value: Any = None


class BadArguments(Exception):
    """Raised by `expect`, and reworded by `Context.call`, which knows the global's name."""


def expect(args: tuple[Any, ...], *kinds: Any, optional: int = 0) -> tuple[Any, ...]:
    """Check a builder's arguments, and give them with None for the optional ones left out.

    Each of `kinds` is an exact type, a tuple of exact types, or `object` for anything.
    """
    if not len(kinds) - optional <= len(args) <= len(kinds):
        raise BadArguments(f"is given {len(args)} arguments, but takes {len(kinds)}")
    for number, (value, kind) in enumerate(zip(args, kinds, strict=False), 1):
        found = type(value)
        if not (found is kind or kind is object or (type(kind) is tuple and found in kind)):
            wanted = (kind[0] if type(kind) is tuple else kind).__name__
            raise BadArguments(f"needs a {wanted} as argument {number}, not {quote(value)}")
    return args + (None,) * (len(kinds) - len(args))


def inert(context: Context, name: Global, args: tuple[Any, ...], state: Any = None) -> Opaque:
    """What a builder gives for a call that it declines: the same as if there were no builder."""
    context.note_foreign(name)
    made = Opaque(name)._called("call", args)
    made.state, made._has_state, made._origins = state, state is not None, context.origins
    return made
