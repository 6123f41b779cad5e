"""The ranks of a torch process group, taking the steps of one call together."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._errors import Error, UnsupportedError
from .._text import quote

_T = TypeVar("_T")


class Group:
    """With None for a group, this process is the only rank."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._dist: Any = sys.modules.get("torch.distributed")
        is_group = isinstance(group, getattr(self._dist, "ProcessGroup", ()))
        if group is not None and not is_group:
            raise UnsupportedError(
                f"group must be a process group that this rank is in, not {quote(group)}",
                advice="pass torch.distributed.group.WORLD, or a mesh's .get_group()",
            )
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def gather(self, value: _T) -> list[_T]:
        """The value of each rank."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        self._dist.all_gather_object(values, value, group=self._group)
        return values

    @contextmanager
    def step(self) -> Iterator[None]:
        """If the block raises on any rank it raises on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(self._for_the_others(error))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure

    def _for_the_others(self, error: Exception) -> Error:
        """The same news in a form that is sure to pickle."""
        if not isinstance(error, Error):
            return Error(f"rank {self.rank} failed with {type(error).__name__}: {error}")
        kind = next(base for base in type(error).__mro__ if base.__module__ == Error.__module__)
        cause = f"on rank {self.rank}, {error.cause}"
        told: Error = kind(cause, file=error.file, tensor=error.tensor, place=error.place)
        return told
