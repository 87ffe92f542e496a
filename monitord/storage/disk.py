"""The disk under the state folder, and the reserve that lets work go on when it is full.

The reserve is a file that holds space, and some empty ones that hold inodes. A write that fails for lack of room is
given a slice of it and repeated at once. Slices are small, because a program that keeps trying to write takes
whatever is left of each within microseconds.
"""

import errno
import math
import os
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum

from monitord.paths import private

_LARGEST_RESERVE = 16 << 20
_INODES = 128
_FIRST_SLICE, _PIECE = 32 << 10, 256 << 10
_SLACK, _SLACK_INODES = 1 << 20, 16  # What a refill leaves for commands to write their own files.
_SNATCHED_WITHIN = 0.1  # Room that is gone this soon was not used by the command that it was left for.

# SQLite has a code for ENOSPC, but reports a quota as any other write that failed.
_SQLITE_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class Priority(Enum):
    """Who asks for room. The value is the share of the reserve that they must leave for the others."""

    COMMAND = 3 / 4  # What a command may write for itself, such as an agent's transcript.
    MONITOR = 1 / 2
    WORK = 1 / 4  # Turns, checks, events and new messages.
    NOTICE = 1 / 8
    LEDGER = 0


def is_full(error: BaseException) -> bool:
    number = getattr(error, "errno", None)
    return number in (errno.ENOSPC, errno.EDQUOT) or getattr(error, "sqlite_errorcode", 0) in _SQLITE_FULL


def no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def create(path: str) -> None:
    """Make an empty file. One that exists is not opened, since closing it would drop SQLite's locks on it."""
    with suppress(FileExistsError):
        os.close(private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))


def _extend(fd: int, size: int) -> None:
    """Make a file this long, with space behind each new byte."""
    while (end := os.fstat(fd).st_size) < size:
        try:
            os.posix_fallocate(fd, end, size - end)
        except (AttributeError, OSError) as error:  # macOS lacks it, and so do some file systems.
            if is_full(error):
                raise
            os.pwrite(fd, os.urandom(min(size - end, _PIECE)), end)  # Zeros might be compressed away.


class Disk:
    def __init__(self, home: str) -> None:
        self._home, self._folder = home, os.path.join(home, "reserve")
        self._space = os.path.join(self._folder, "space")
        self.held = self._inodes = 0
        self._count()
        self.reserve = self.held  # What `held` is when the reserve is whole.
        self.spent = 0  # All that has ever been given out.
        self.full = (
            False  # From a write that found no room until the reserve is whole again, with room to spare.
        )
        self.over_quota = False
        self.times_full = 0
        self._contested = False  # Another program takes whatever is free.
        self._left_room_at = -math.inf
        self.on_full: Callable[[], object] = lambda: None

    def _count(self) -> None:
        """Someone who is short of space may well delete the reserve."""
        self.held = self._inodes = 0
        with suppress(FileNotFoundError):
            self.held = os.stat(self._space).st_size
        if os.path.exists(self._inode(_INODES - 1)):
            self._inodes = _INODES
        while self._inodes < _INODES and os.path.exists(self._inode(self._inodes)):
            self._inodes += 1

    def _inode(self, number: int) -> str:
        return f"{self._folder}/inode-{number}"

    def _free(self) -> tuple[int, int]:
        """Bytes and inodes. Some file systems count neither."""
        found = os.statvfs(self._home)
        return (
            found.f_bavail * found.f_frsize if found.f_blocks else sys.maxsize,
            found.f_favail if found.f_files else sys.maxsize,
        )

    def free(self) -> int:
        return self._free()[0]

    def note_full(self, error: BaseException) -> None:
        self.over_quota |= getattr(error, "errno", None) == errno.EDQUOT
        self._contested |= time.monotonic() - self._left_room_at < _SNATCHED_WITHIN
        if not self.full:
            self.full = True
            self.times_full += 1
        self.on_full()

    def _release(self, size: int, inodes: int, priority: Priority) -> bool:
        """Returns whether there was anything to give. The bytes go last, to be fresh for the caller."""
        inodes = min(inodes, self._inodes - int(_INODES * priority.value))
        size = min(size, self.held - int(self.reserve * priority.value))
        for _ in range(inodes):
            self._inodes -= 1
            with suppress(FileNotFoundError):
                os.unlink(self._inode(self._inodes))
        if size > 0:
            self.held -= size
            self.spent += size
            with suppress(FileNotFoundError):
                os.truncate(self._space, self.held)
        return size > 0 or inodes > 0

    def insist[*Args, T](
        self, write: Callable[[*Args], T], *args: *Args, size: int = 0, priority: Priority = Priority.WORK
    ) -> T:
        """Call `write`, and while the disk is full, call it again with ever more of the reserve.

        It should be one small step that is safe to repeat. `size` is about how much it writes.
        """
        extra, inodes = _FIRST_SLICE, 1
        while True:
            try:
                return write(*args)
            except (OSError, sqlite3.OperationalError) as error:
                if not is_full(error):
                    raise
                self.note_full(error)
                free, free_inodes = self._free()
                only_inodes = not free_inodes and free > size + _SLACK
                if not self._release(
                    0 if only_inodes else size + extra,
                    inodes if self.over_quota or free_inodes < _SLACK_INODES // 4 else 0,
                    priority,
                ):
                    raise
            extra, inodes = 2 * extra, 2 * inodes

    def allocate(self, fd: int, size: int, priority: Priority) -> None:
        """Make a file at least this long, so that no write within it needs room."""
        while (end := os.fstat(fd).st_size) < size:
            piece = min(size - end, _PIECE)
            self.insist(_extend, fd, end + piece, size=piece, priority=priority)

    def leave_room(self, priority: Priority) -> None:
        """Leave a little for a program that is about to write, whose writes cannot be repeated."""
        free, inodes = self._free()
        if self.over_quota:
            free = inodes = 0
        if not self._contested and free < _SLACK // 2 and self._release(_SLACK - free, 0, Priority.COMMAND):
            free, self._left_room_at = _SLACK, time.monotonic()
        self._release(2 * _FIRST_SLICE - free, _SLACK_INODES // 4 - inodes, priority)

    def check_room(self, size: int) -> None:
        """Refuse new work that would use up what is kept for notices and for ending commands."""
        # A text is stored with its event, each first in the ledger's journal.
        if self.full and not self.refill() and self.held - 4 * size <= self.reserve * Priority.WORK.value:
            raise no_space()

    def refill(self) -> bool:
        """Take back what was given out, as far as there is room. Returns whether the disk is no longer full."""
        self._count()
        free, inodes = self._free()
        self.reserve = max(self.reserve, min((self.held + free) // 3 & -_FIRST_SLICE, _LARGEST_RESERVE))
        if self.full or self.held < self.reserve or self._inodes < _INODES:
            try:
                self._take(free - _SLACK, inodes - _SLACK_INODES)
            except OSError as error:
                if not is_full(error):
                    raise
        return not self.full

    def _take(self, size: int, inodes: int) -> None:
        with suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        with open(
            self._space, "r+b", 0, opener=lambda path, flags: private(path, flags | os.O_CREAT)
        ) as file:
            before, goal = self.held, min(self.reserve, (self.held + size) & -_FIRST_SLICE)
            try:
                while self.held < goal:
                    _extend(file.fileno(), step := min(goal, self.held + 4 * _PIECE))
                    self.held = step
                while self._inodes < _INODES and inodes > 0:
                    create(self._inode(self._inodes))
                    self._inodes, inodes = self._inodes + 1, inodes - 1
                if self.full and inodes > 0 and size > self.held - before + _SLACK:
                    _extend(file.fileno(), self.held + 2 * _SLACK)  # Only a try shows what a quota allows.
                    self.full = self.over_quota = self._contested = False
            finally:
                file.truncate(self.held)
