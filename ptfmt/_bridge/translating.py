"""Copying a structure with some of its values translated, for both directions of the bridge.

Unlike `tree.rebuild.substitute`, this translates dict keys and set items too, and goes on into the
attributes of torch's tensors, which no survey sees.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import Error, LimitError, UnsupportedError
from .._opaque import Opaque
from .._tree.children import INDEX, SCALARS, compartments, in_order
from .._tree.names import place_of
from .._tree.rebuild import shallow_copy
from .._values import DICTS, SETS, OrderedSet

_MUTABLE = DICTS | {list}
_NOT_TORCHS = (Error, MemoryError, OSError, RecursionError, Warning)


def torch_failure(error: Exception) -> UnsupportedError:
    """One of torch's exceptions as one of ptfmt's, to which callers add the tensor's name."""
    first_line = str(error).partition("\n")[0]
    return UnsupportedError(f"torch raised {type(error).__name__}: {first_line}")


@contextmanager
def torch_errors() -> Iterator[None]:
    """`torch_failure` for a block, off the hot paths."""
    try:
        yield
    except _NOT_TORCHS:
        raise
    except Exception as error:
        raise torch_failure(error) from None


class Translator:
    """One pass over one structure. Sharing and cycles are kept. A subclass supplies `_convert`."""

    def __init__(self) -> None:
        self._twins: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept alive, so that their ids are not used again
        self._unfilled: list[tuple[Any, Any, tuple[Any, ...]]] = []
        self._suspects: list[Any] = []  # where an error was met, innermost first
        self._owners: tuple[Any, ...] = ()  # the tensors in whose attributes the pass now is
        self._keep: Container[int] = ()

    def translate(self, root: Any, keep: Container[int] = ()) -> Any:
        """The containers whose ids are in `keep` are shared with the result, not copied."""
        self._keep = keep
        try:
            result = self._twin(root)
            while self._unfilled:
                source, target, self._owners = self._unfilled.pop()
                self._fill(source, target)
        except RecursionError:  # Only tuples take stack, and a survey sees none in attributes.
            raise LimitError("its tuples are nested too deeply") from None
        except Error as error:
            raise error.at(place=place_of(root, [*self._suspects, *self._owners])) from None
        return result

    def _convert(self, value: Any) -> Any:
        """What stands for a value that is not a plain container. It may be the value itself."""
        raise NotImplementedError

    def _twin(self, value: Any) -> Any:
        kind, key = type(value), id(value)
        if kind in SCALARS or key in self._keep:
            return value
        if key in self._twins:
            return self._twins[key]
        if kind in _MUTABLE:
            twin = self._copy(value)
        elif kind is tuple:
            twin = tuple(map(self._twin, value))
        elif kind in SETS:
            twin = self._set(value)
        else:
            try:
                twin = self._convert(value)
            except Exception as error:
                self._suspects.append(value)
                if isinstance(error, _NOT_TORCHS):
                    raise
                raise torch_failure(error) from None
        self._twins[key] = twin
        self._originals.append(value)
        return twin

    def _copy(self, node: Any) -> Any:
        """A copy whose members are translated later, so that depth costs no stack."""
        twin = shallow_copy(node)
        for (kind, source), (_, target) in zip(compartments(node), compartments(twin), strict=True):
            if source:
                self._unfilled.append((source, target, self._owners))
            if kind is not INDEX and type(node) is not Opaque:
                target.clear()
        return twin

    def _copy_attributes(self, owner: Any, source: dict[str, Any], target: dict[str, Any]) -> None:
        self._unfilled.append((source, target, (owner, *self._owners)))

    def _set(self, items: Any) -> Any:
        old = list(in_order(items))
        new = list(map(self._twin, old))
        if all(map(operator.is_, old, new)):
            return items
        return frozenset(new) if type(items) is frozenset else OrderedSet.of(new)

    def _fill(self, source: Any, target: Any) -> None:
        if type(source) is list:
            target[:] = map(self._twin, source)
            return
        keys = source
        if not SCALARS.issuperset(map(type, source)):
            keys = list(map(self._twin, source))
        for key, value in zip(keys, map(self._twin, source.values()), strict=True):
            target[key] = value
        if len(target) < len(source):
            self._suspects.append(source)
            raise UnsupportedError("two of its keys would be written as the same one")
