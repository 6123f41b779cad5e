"""What the pickles of one file share while they are read."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from ..._errors import CorruptError, UnsupportedError
from ..._limits import Budget
from ..._opaque import Global, Making, Opaque, Origins
from ..._storage.storage import Storage
from ..._text import quote
from ..globals.family import ITEM_COST, BadArguments, Declined, StatefulBuilder, inert
from ..globals.known import INERT, SAFE
from ..globals.registry import builder_for, stateful_builder_for
from .hashing import KeyGuard

_MAX_CALL_DEPTH = 8  # some builders apply a function that is their argument


class Context:
    """The budget and the policy for one call. Builders know it as a `BuildContext`."""

    def __init__(self, budget: Budget, *, weights_only: bool, lossless: bool) -> None:
        self.budget = budget
        self.limits = budget.limits
        self.weights_only = weights_only
        self.lossless = lossless  # keep what is needed only to write the same bytes again
        self.foreign: dict[str, None] = {}  # names, in order of first use
        self.origins = Origins()
        self.check_keys: Callable[..., None] = KeyGuard(budget).check
        # Salvage sets this. Given a size and an error, it makes a storage that cannot be read.
        self.lost_storage: Callable[[int, CorruptError], Storage] | None = None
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
            builder = builder_for(name)
            if builder is not None:
                if self._calls == _MAX_CALL_DEPTH:
                    raise CorruptError(f"{name} is wrapped in more calls than any pickler makes")
                self._calls += 1
                try:
                    return builder(self, args)
                except Declined:
                    return inert(self, name, args)
                except BadArguments as error:
                    raise CorruptError(f"{name} {error}") from None
                finally:
                    self._calls -= 1
            if name in SAFE and name not in INERT:
                raise UnsupportedError(f"the pickle calls {name}, which no checkpoint does")
            self.note_foreign(name)
            self._inert.add(name)
        made = callee._called(making, args)
        object.__setattr__(made, "_origins", self.origins)  # Opaque.__setattr__ is slow
        return made

    def stateful_builder(self, name: Global) -> StatefulBuilder | None:
        """The builder for `name` that takes a tensor's state too, if it has one."""
        return stateful_builder_for(name)

    def read_nested(self, data: bytes) -> Any:
        """The structure saved in a whole checkpoint that a pickle holds as bytes."""
        raise UnsupportedError("a checkpoint cannot be nested here")

    def charge_copy(self, items: Collection[Any]) -> None:
        self.budget.repeat(ITEM_COST * len(items), "copying containers")
