"""The CRC of a run of bytes that is seen in pieces, in any order."""

from __future__ import annotations

import threading

from .._io.crc import crc32, join_crcs


class PartialCrc:
    """The CRC of each stretch seen so far. Pieces may be added from several threads."""

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, int]] = {}  # stop -> (start, CRC)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._runs)

    def continues(self, start: int) -> bool:
        """Whether a piece at `start` would lengthen a stretch, and not begin one."""
        return start in self._runs

    def add(self, start: int, data: bytes | memoryview) -> None:
        if not data:
            return
        with self._lock:
            first, crc = self._runs.pop(start, (start, 0))
        run, stop = (first, crc32(data, crc)), start + len(data)
        with self._lock:
            self._runs[stop] = min(run, self._runs.get(stop, run))

    def gaps(self, size: int) -> list[tuple[int, int]]:
        """The ranges that must yet be added. Of stretches that overlap, only the first is kept."""
        gaps, kept, position = [], {}, 0
        for start, stop, crc in self._in_order():
            if start < position:
                continue
            if start > position:
                gaps.append((position, start))
            kept[stop] = start, crc
            position = stop
        if position < size:
            gaps.append((position, size))
        self._runs = kept
        return gaps

    def value(self) -> int:
        """The CRC of the whole, once there are no gaps."""
        return join_crcs((crc, stop - start) for start, stop, crc in self._in_order())

    def _in_order(self) -> list[tuple[int, int, int]]:
        return sorted((start, stop, crc) for stop, (start, crc) in self._runs.items())
