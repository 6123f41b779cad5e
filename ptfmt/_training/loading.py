"""Moving the values of a checkpoint's tensors into the regions of the caller's memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._bridge.regions import LiveRegion
from .._dtypes import DType
from .._errors import Error, RequestError
from .._io.threads import Meter, Progress
from .._limits import Limits
from .._storage.check import sources_of
from .._storage.joint_check import JointCheck, Share
from .._storage.storage import Storage
from .._storage.transfer import PieceReceiver, transfer
from .._storage.view import View, c_strides
from .._tensors.dense import Tensor
from .._tensors.rounding import Rounder, refuse_losses, refuse_scaled
from .._tensors.streaming import values_of
from .._tensors.ties import tie_of
from .._text import quote, quote_all
from .targets import Target

_SAME_DTYPE = "give the target the checkpoint's dtype"


class _Fill(NamedTuple):
    name: str
    values: Storage  # in the region's own order and dtype
    region: LiveRegion


class Loading:
    """`add` each tensor, which changes nothing. Then `run`, and `finish`."""

    def __init__(self, ranks: int, progress: Progress | None) -> None:
        self._check = JointCheck(ranks)
        self._meter = Meter(progress)
        self._rounders: dict[DType, Rounder] = {}
        self._fills: dict[Hashable, _Fill] = {}  # by the identity of the region
        self._repeats: list[_Fill] = []  # Their regions get their values under another name.
        self._seen: set[Hashable] = set()
        self._differing: list[_Fill] = []

    def add(self, name: str, source: Tensor, target: Target) -> None:
        """The two have one shape."""
        if source._dtype is not target.dtype:
            _check_cast(name, source, target.dtype)
        if source.size:
            source.storage._require()
        for box, region in target.parts:
            view = source._view.part((*box, ...)) if box else source._view
            part = source._with_view(view.permuted(region.axes))
            pair = region.identity, tie_of(part)
            if pair in self._seen:  # It is tied on both sides.
                continue
            self._seen.add(pair)
            fill = _Fill(name, self._values(name, part, target.dtype), region)
            if self._fills.setdefault(region.identity, fill) is not fill:
                self._repeats.append(fill)

    def _values(self, name: str, part: Tensor, dtype: DType) -> Storage:
        values = values_of(part)
        if part.nbytes < part.storage.nbytes:
            values = self._check.deferred(values)
        if part._dtype is dtype:
            return values
        if dtype not in self._rounders:
            self._rounders[dtype] = Rounder(dtype)
        compact = Tensor(values, View(part._dtype, part.shape, c_strides(part.shape)))
        return self._rounders[dtype].cast(compact, name).storage

    def run(self) -> Share:
        """Fill the regions. Gives this rank's part in the check of what was not read whole."""
        fills = list(self._fills.values())
        overlapping = _overlapping(fills)
        # Memory that has values under two names is read back, since the two may differ.
        doubtful = self._repeats + overlapping
        self._meter.total = sum(fill.values.nbytes for fill in fills + doubtful)
        with self._naming_faults():
            for receiver in _Filler(fills, overlapping), _Comparer(doubtful, self._differing):
                transfer(receiver.storages, receiver, self._meter)
        return self._check.share()

    def finish(self, shares: list[Share], rank: int, limits: Limits) -> None:
        """Raise unless what was read is sound, and the target now holds it."""
        with self._naming_faults():
            self._check.finish_among(shares, rank)
        for dtype, rounder in self._rounders.items():
            losses = rounder.losses(limits)
            # A shard may be too small to say whether a whole tensor has become zeros.
            overflows = {name: loss._replace(is_erased=False) for name, loss in losses.items()}
            refuse_losses(overflows, dtype, _SAME_DTYPE)
        if self._differing:
            region = self._differing[0].region
            fills = chain(self._fills.values(), self._repeats)
            names = dict.fromkeys(fill.name for fill in fills if _meet(fill.region, region))
            raise RequestError(
                f"{quote_all(names, 4)} share memory in the target, but differ in the checkpoint",
                advice="untie them, or leave one out with exclude=...",
            )

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            fills = [*self._fills.values(), *self._repeats]
            direct = (fill for fill in fills if fill.values._is_blamed(error))
            # Finding the sources may open chunks, so it comes second.
            beneath = (f for f in fills if any(s._is_blamed(error) for s in sources_of(f.values)))
            names = (fill.name for fill in chain(direct, beneath))
            raise error.at(tensor=error.tensor or next(names, None)) from None


def _check_cast(name: str, source: Tensor, dtype: DType) -> None:
    if source._dtype.kind != "float" or dtype.kind != "float":
        raise RequestError(
            f"it is {quote(source.torch_dtype)} in the checkpoint and {quote(dtype.name)} in the "
            "target, and only floats are cast",
            advice=_SAME_DTYPE,
        )
    refuse_scaled({name: source}, _SAME_DTYPE)


def _meet(a: LiveRegion, b: LiveRegion) -> bool:
    return a.space == b.space and a.low < b.high and b.low < a.high


def _overlapping(fills: Iterable[_Fill]) -> list[_Fill]:
    """Those whose range of memory meets that of another tensor's."""
    found: dict[Hashable, _Fill] = {}
    furthest: dict[Hashable, _Fill] = {}  # so far, in each space
    for fill in sorted(fills, key=lambda fill: fill.region.low):
        other = furthest.setdefault(fill.region.space, fill)
        if other.name != fill.name and _meet(other.region, fill.region):
            found.update({other.region.identity: other, fill.region.identity: fill})
        if fill.region.high > other.region.high:
            furthest[fill.region.space] = fill
    return list(found.values())


class _Filler(PieceReceiver):
    def __init__(self, fills: list[_Fill], overlapping: list[_Fill]) -> None:
        super().__init__([fill.values for fill in fills])
        self._fills = fills
        self._shared = {fill.region for fill in overlapping}

    def memory_for(self, index: int) -> memoryview | None:
        """Memory that another thread may write to is no place to compute a CRC."""
        region = self._fills[index].region
        return None if region.memory is None or region in self._shared else region.memory.data

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        fill = self._fills[index]
        try:
            fill.region.write(start, np.frombuffer(piece, np.uint8))
        except Error as error:
            raise error.at(tensor=fill.name) from None


class _Comparer(PieceReceiver):
    def __init__(self, fills: list[_Fill], differing: list[_Fill]) -> None:
        super().__init__([fill.values for fill in fills])
        self._fills = fills
        self._differing = differing

    def take_piece(self, index: int, start: int, piece: memoryview) -> None:
        fill = self._fills[index]
        if not fill.region.holds(start, np.frombuffer(piece, np.uint8)):
            self._differing.append(fill)
