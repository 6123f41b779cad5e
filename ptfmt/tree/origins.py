"""How a file's numpy values were pickled, kept for the foreign objects that hold them.

On its own, an array is saved as a tensor and a numpy scalar as a number. Inside a foreign object
they belong to that object's class, which would break on anything else. So there they are written
as they came.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..opaque import Global, Opaque

_Entry = tuple[Any, Global, tuple[Any, ...], Any]  # a value, and the call and state that made it


class Origins:
    def __init__(self, entries: list[_Entry] | None = None) -> None:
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
        form.state = state
        return form

    def __reduce__(self) -> tuple[Any, ...]:
        return Origins, (list(self._entries.values()),)
