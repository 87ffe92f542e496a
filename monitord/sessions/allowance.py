"""What one stream of a job may take from the reserve when the disk is full.

The rules:

- A little output gets through, so that matches are seen and turns end.
- More than that is a flood. Its log is trimmed, and if that makes no room it waits, and so its command blocks.
- A command that is being ended cannot wait, so what there is no room for is dropped.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio

from monitord.storage.disk import Priority, is_full

if TYPE_CHECKING:
    from monitord.sessions.job import Job

_PAUSE = 0.25
# As shares of the reserve: what a monitor may write at once, and what it and any other job may take in all.
_MONITOR_BLOCK, _MONITOR, _OTHER = 1 / 64, 1 / 8, 1 / 4


class NoRoom(Exception):
    """The job is being ended, and the rest of this stream cannot be stored."""


class Allowance:
    """It holds for one spell of a full disk."""

    __slots__ = ("_job", "_spell", "_taken")

    def __init__(self, job: Job) -> None:
        self._job = job
        self._spell = self._taken = 0

    async def store[T](self, write: Callable[[], T], size: Callable[[], int]) -> T:
        """Call `write`, which has just found the disk full, until it succeeds. It writes about `size()` bytes."""
        job, core, disk = self._job, self._job.core, self._job.core.ledger.disk
        while True:
            if self._spell != disk.times_full:
                self._spell, self._taken = disk.times_full, 0
            floods = self._is_flood(size())
            if floods and job.plan.session_id and not job.finished:
                await core.persist(core.logs.look_at_disk, job.plan.session_id)
            may_try = not floods or await core.persist(disk.refill)
            if may_try and (done := await core.persist(self._try, write, size(), floods)):
                return done[0]
            if job.progress.reason:
                raise NoRoom
            await anyio.sleep(_PAUSE)

    @property
    def _is_monitor(self) -> bool:
        return (self._job.plan.source or "").startswith("mon_")

    def _is_flood(self, size: int) -> bool:
        reserve = self._job.core.ledger.disk.reserve
        if self._is_monitor and size > reserve * _MONITOR_BLOCK:
            return True
        share = _MONITOR if self._is_monitor and not self._job.progress.reason else _OTHER
        return self._taken + size > reserve * share

    def _try[T](self, write: Callable[[], T], size: int, floods: bool) -> tuple[T] | None:
        job, disk = self._job, self._job.core.ledger.disk
        priority = Priority.MONITOR if self._is_monitor and not job.progress.reason else job.priority
        spent = disk.spent
        try:
            return (write() if floods else disk.insist(write, size=size, priority=priority),)
        except OSError as error:
            if not is_full(error):
                raise
            disk.note_full(error)
            return None
        finally:
            self._taken += disk.spent - spent
