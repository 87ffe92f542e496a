"""Decides which log must yield when the disk runs short.

The rules:

- The disk is short once less than 1 GiB is free, and also less than all the logs take.
- A log that has grown by 1 MiB since the disk ran short is a flood. Floods are trimmed first, until together they
  take an eighth of what is free.
- Other logs are trimmed only to make up for what monitord itself has written since, the largest first. So history
  is not given up to another program that fills the disk.
- Trimming gains too little from a log of 1 MiB, or from logs of 8 MiB in all.
"""

from collections.abc import Iterable
from typing import Protocol

_ROOM = 1 << 30
SMALL_LOG, _SMALL_TOTAL = 1 << 20, 8 << 20
_SMALLEST_SEGMENT = 256 << 10


class _Log(Protocol):
    kept: int


def _is_short(free: int, total: int) -> bool:
    return total > _SMALL_TOTAL and free < min(_ROOM, total)


def segment_size(free: int) -> int:
    """A trim drops a whole segment, so on a small disk they must be small too."""
    return max(free // 16, _SMALLEST_SEGMENT)


class Trimming[Log: _Log]:
    def __init__(self) -> None:
        self._growth: dict[Log, int] = {}
        self._owed = 0  # Written and not made up for.
        self._short = False

    def grew(self, log: Log | None, size: int) -> None:
        """With no log, it is space that went to something else of monitord's."""
        self._owed += size
        if log:
            self._growth[log] = self._growth.get(log, 0) + size

    def floods(self, log: Log) -> None:
        self._growth[log] = max(self._growth.get(log, 0), SMALL_LOG)

    def trimmed(self, size: int) -> None:
        self._owed = max(self._owed - size, 0)

    def forget(self, log: Log) -> None:
        self._growth.pop(log, None)

    def look(self, total: int, free: int) -> None:
        """Only what is written while the disk is short counts."""
        was_short, self._short = self._short, _is_short(free, total)
        if not (was_short and self._short):
            self._growth.clear()
            self._owed = 0

    def choose(self, logs: Iterable[Log], total: int, free: int) -> Log | None:
        if not _is_short(free, total):
            return None
        floods = [log for log, size in self._growth.items() if size >= SMALL_LOG]
        flood = max(floods, key=lambda log: log.kept, default=None)
        if flood and flood.kept > max(free // 8 // len(floods), SMALL_LOG):
            return flood
        if self._owed < max(free // 4, _SMALL_TOTAL):
            return None
        largest = max(logs, key=lambda log: log.kept)
        return largest if largest.kept > SMALL_LOG else None
