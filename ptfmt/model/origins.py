"""How a file's numpy values were pickled, kept for the foreign objects that hold them.

On its own, an array is saved as a tensor and a numpy scalar as a number. Inside a foreign object
they belong to that object's class, which would break on anything else. So there they are written
as they came.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from .opaque import Opaque


class Origins:
    def __init__(self, entries: list[tuple[Any, Opaque]] | None = None) -> None:
        # Each value is kept beside its form, so that its id is not given to another.
        self._entries = {id(value): (value, form) for value, form in entries or ()}

    def add(self, value: Any, form: Opaque) -> None:
        """`form` is the call that made `value`. An array's state leaves out the data."""
        self._entries.setdefault(id(value), (value, form))

    def form_of(self, value: Any) -> Opaque | None:
        """What to pickle in the place of `value`, if it was read from this file."""
        if id(value) not in self._entries:
            return None
        form = self._entries[id(value)][1]
        if isinstance(value, np.ndarray):
            form = copy.copy(form)
            dtype, is_fortran = form.state[-2:]
            form.state += (value.astype(dtype, copy=False).tobytes("F" if is_fortran else "C"),)
        return form

    def __reduce__(self) -> tuple[Any, ...]:
        return Origins, (list(self._entries.values()),)
