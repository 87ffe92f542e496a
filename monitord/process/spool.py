"""Moves a child's output from its FIFO to disk, where a killed daemon cannot lose it.

A spool is a run of files named `<stream>.<number>`, each holding SEGMENT bytes of the stream. The files'
sizes alone say how much has arrived, and a file is deleted once its lines are safely in the log.
"""

import array
import errno
import fcntl
import os
import termios
from contextlib import suppress

from monitord.paths import private
from monitord.process.platform import LINUX

SEGMENT = 1 << 20
READ_SIZE = 256 << 10

# A user's pipes share one budget, past which all of their programs get tiny pipes. So start small.
_SMALL_PIPE = 8 << 10
_MOST_GROWN = 64
_grown: set[int] = set()


def resize_pipe(fd: int, size: int) -> None:
    if LINUX:
        with suppress(OSError):  # Over the budget, or holding more than would fit.
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


class Spool:
    __slots__ = ("_first", "_prefix", "_splices", "_unsaved", "end", "fd", "writers")

    def __init__(self, folder: str, stream: str, numbers: list[int]) -> None:
        """Open the FIFO `stream` in `folder`, which already holds the segments with these numbers."""
        self._prefix = os.path.join(folder, stream)
        self._first = min(numbers, default=0)
        self._unsaved = b""
        self._splices = LINUX
        self.end = (
            max(numbers) * SEGMENT + os.stat(f"{self._prefix}.{max(numbers)}").st_size if numbers else 0
        )
        self.writers = True  # False once the FIFO has read as ended.
        self.fd = os.open(self._prefix, os.O_RDONLY | os.O_NONBLOCK)
        self.shrink()

    def shrink(self) -> None:
        _grown.discard(self.fd)
        resize_pipe(self.fd, _SMALL_PIPE)

    def close(self) -> None:
        _grown.discard(self.fd)
        os.close(self.fd)

    @property
    def grown(self) -> bool:
        return self.fd in _grown

    def waiting(self) -> int:
        """How many bytes have yet to be pulled."""
        count = array.array("i", [0])
        fcntl.ioctl(self.fd, termios.FIONREAD, count)
        return count[0] + len(self._unsaved)

    def read(self, offset: int) -> bytes | None:
        """The stream from `offset`: what the spool holds there, or else what the FIFO holds now.

        None if the segment for that offset has gone.
        """
        number, within = divmod(offset, SEGMENT)
        is_new = offset == self.end and not within
        try:
            fd = private(f"{self._prefix}.{number}", os.O_RDWR | os.O_CREAT * is_new)
        except FileNotFoundError:
            return None
        try:
            if offset == self.end:
                self._pull(fd, within, min(READ_SIZE, SEGMENT - within))
            return os.pread(fd, READ_SIZE, within)
        finally:
            os.close(fd)

    def _pull(self, fd: int, at: int, most: int) -> None:
        try:
            if self._splices:  # One step, so the bytes are always in the FIFO or in the file.
                moved = os.splice(self.fd, fd, most, offset_dst=at, flags=os.SPLICE_F_NONBLOCK)
            else:
                self._unsaved = self._unsaved or os.read(self.fd, most)
                moved = os.pwrite(fd, self._unsaved, at)
                self._unsaved = self._unsaved[moved:]
        except BlockingIOError:
            return
        except OSError as error:
            if not self._splices or error.errno not in (
                errno.EINVAL,
                errno.ENOSYS,
                errno.EOPNOTSUPP,
                errno.EPERM,
            ):
                raise
            self._splices = False  # The file system, or a filter on system calls, does not allow it.
            return self._pull(fd, at, most)
        self.end += moved
        self.writers = moved > 0
        if moved > _SMALL_PIPE // 2 and not self.grown and len(_grown) < _MOST_GROWN:
            _grown.add(self.fd)
            resize_pipe(self.fd, READ_SIZE)

    def discard_before(self, offset: int) -> None:
        """Delete the segments that end before `offset`. The newest stays, as it records the stream's size."""
        while self._first < (offset - 1) // SEGMENT:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._prefix}.{self._first}")
            self._first += 1
