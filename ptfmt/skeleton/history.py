"""What the changes to one record add up to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from .coverage import Coverage
from .entries import Change, Witness
from .regions import Region

Check = Callable[[Witness], bool]
"""Whether the file still holds a witness."""


class History:
    """Changes arrive from many logs in any order, and count in the order of their clocks.

    A fill whose witness is gone from the file, with no later change to explain that, is doubted:
    its region counts as missing.
    """

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.doubted: list[Change] = []
        self._coverage = Coverage()
        self._applied = 0  # how many of the changes `_coverage` has taken in
        self._latest = 0  # the highest clock among those
        self._latest_void = 0

    def settled(self) -> Coverage | None:
        """The coverage, if no change is waiting to be checked."""
        return self._coverage if self._applied == len(self.changes) else None

    def coverage(self, holds: Check) -> Coverage:
        if self.settled() is None:
            news = sorted(self.changes[self._applied :], key=_order)
            if self.doubted or not all(self._follows(change, holds) for change in news):
                self.replay(holds)
            else:
                for change in news:
                    self._apply(change)
        return self._coverage

    def replay(self, holds: Check) -> None:
        """Work everything out again."""
        self.doubted = [change for change, witness in self.witnessed() if not holds(witness)]
        doubted = set(self.doubted)
        self._coverage, self._applied = Coverage(), 0
        for change in sorted(self.changes, key=_order):
            self._apply(change, trusted=change not in doubted)

    def add_own(self, change: Change) -> None:
        """Add what this process has just done, which needs no check."""
        self.changes.append(change)
        if self._applied == len(self.changes) - 1:
            self._apply(change)

    def widen_last(self, union: Region, added: Region) -> None:
        self.changes[-1].region = union
        if self._applied == len(self.changes):
            self._coverage.mark(added, True)

    def forget(self, lost: Collection[Change]) -> None:
        self.changes = [change for change in self.changes if change not in lost]
        self._coverage, self._applied, self._latest, self._latest_void = Coverage(), 0, 0, 0

    def witnessed(self) -> Iterator[tuple[Change, Witness]]:
        """The witnesses that no later change wrote over, latest first."""
        later = Coverage()
        for change in sorted(self.changes, key=_order)[::-1]:
            witness = change.witness
            if witness is not None and not later.count(Region(witness.offset, len(witness.data))):
                yield change, witness
            later.mark(change.region, True)

    def _follows(self, change: Change, holds: Check) -> bool:
        """Whether a change can simply be laid over those before it. Fills commute."""
        if not change.filled:
            return change.clock >= self._latest
        intact = change.witness is None or holds(change.witness)
        return intact and change.clock > self._latest_void

    def _apply(self, change: Change, *, trusted: bool = True) -> None:
        self._coverage.mark(change.region, change.filled and trusted)
        self._applied += 1
        self._latest = max(self._latest, change.clock)
        if not change.filled:
            self._latest_void = max(self._latest_void, change.clock)


def _order(change: Change) -> tuple[int, bool]:
    return change.clock, not change.filled  # in a tie, missing is the safe answer
