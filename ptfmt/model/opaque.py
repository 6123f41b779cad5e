"""Objects of foreign classes, held as inert data."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from ..text import escape

Making = Literal["reference", "call", "new"]


class Global(NamedTuple):
    """The name of a class, function or constant. It is only ever compared, never imported."""

    module: str
    qualname: str

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}"


class Opaque:
    """An object of a class that ptfmt does not know, or such a class or function itself.

    `name` is the class or function, `args` and `kwargs` are what it would have been called with,
    `state` is what would have been set on the result, and `list_items` and `dict_items` are
    what would have been put into it. Entries of a dict `state` also read as attributes, so
    `args.lr` works on a Namespace.
    """

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    state: Any = None
    list_items: list[Any] | None = None
    dict_items: dict[Any, Any] | None = None

    _making: Making = "reference"
    _callee: Opaque | None = None  # what was called to make this
    _has_state = False  # None is a state too

    def __init__(self, name: Global) -> None:
        self._global = name

    @property
    def name(self) -> str:
        return str(self._global)

    def _called(self, making: Making, args: tuple[Any, ...]) -> Opaque:
        result = Opaque(self._global)
        result._making, result._callee, result.args = making, self, args
        return result

    def _fields(self) -> dict[Any, Any]:
        """The attributes that the state stands for, if it has one of the usual shapes."""
        state = self.state
        if isinstance(state, dict):
            return state
        slotted = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
        if slotted and (state[0] is None or isinstance(state[0], dict)):
            return {**(state[0] or {}), **state[1]}
        return {}

    def __getattr__(self, name: str) -> Any:
        # Special names are how numpy, copy and IPython probe an object: a file must not answer.
        if not name.startswith(("__", "_repr_", "_ipython_")) and name != "_global":
            for table in (self._fields(), self.dict_items or {}):
                if name in table:
                    return table[name]
            raise AttributeError(f"this {escape(self.name)} has no attribute {name!r}")
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        if self.dict_items is not None:
            return self.dict_items[key]
        if isinstance(key, str):
            return self._fields()[key]
        return (self.args if self.list_items is None else self.list_items)[key]

    def __repr__(self) -> str:
        what = "reference to " if self._making == "reference" else ""
        return f"<Opaque {what}{escape(self.name)}>"
