"""A sharded model as one mapping, whose shards are opened as their tensors are asked for."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from .errors import CorruptError, Error
from .filling import Fills, attach_fills
from .formats.reading import Contents, Reading
from .formats.shards import ShardIndex
from .listing import listed, survey_of
from .tensors.base import BaseTensor
from .text import escape, quote_all


class _Shard(NamedTuple):
    name: str
    tensors: dict[str, BaseTensor]
    fills: Fills


class Shards(Mapping[str, BaseTensor]):
    """The tensors that an index names."""

    def __init__(self, index: ShardIndex, reading: Reading) -> None:
        self.opened: dict[str, _Shard] = {}
        self._index = index
        self._reading = reading

    def __getitem__(self, name: str) -> BaseTensor:
        shard = self._shard(self._index.files[name])
        if name not in shard.tensors:
            raise CorruptError(
                "the index puts it in this shard, which has no such tensor; the two may be from "
                "different versions of the model, so fetch them again",
                file=shard.name,
                tensor=name,
            )
        return shard.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._index.files

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.files)

    def __len__(self) -> int:
        return len(self._index.files)

    def every_shard(self) -> list[_Shard]:
        return [self._shard(file) for file in dict.fromkeys(self._index.files.values())]

    def _shard(self, file: str) -> _Shard:
        with self._reading.lock:
            if file not in self.opened:
                self.opened[file] = self._open(*self._index.read(file))
            return self.opened[file]

    def _open(self, name: str, contents: Contents) -> _Shard:
        try:
            tensors = listed(survey_of(contents.tree, self._reading), name, self._reading)
            unlisted = [key for key in tensors if key not in self]
            if unlisted:
                warnings.warn(
                    f"{escape(name)} also holds {quote_all(unlisted)}, which the index does not "
                    "list; to read those, open that shard by itself",
                    stacklevel=5,
                )
            return _Shard(name, tensors, attach_fills(contents, name, writable=False))
        except Error as error:
            raise error.at(file=name) from None


class ShardFills(Fills):
    """Any shard may be a skeleton."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards

    def missing(self, tensors: Mapping[str, BaseTensor]) -> list[str]:
        shards = self._shards.every_shard()
        unfilled = {name for shard in shards for name in shard.fills.missing(shard.tensors)}
        return [name for name in tensors if name in unfilled]

    def filled_bytes(self) -> tuple[int, int]:
        counts = [shard.fills.filled_bytes() for shard in self._shards.every_shard()]
        return sum(filled for filled, _ in counts), sum(reserved for _, reserved in counts)

    def close(self) -> None:
        with ExitStack() as closing:
            for shard in self._shards.opened.values():
                closing.callback(shard.fills.close)
