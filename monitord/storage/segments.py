"""An event log's files, read as one run of bytes.

A *position* counts the bytes ever written to the log, so it survives rotation and trimming. The open segment
is `events.jsonl`. A closed one is `events-<the position at its end>.jsonl`. When the newest closed segment
is trimmed it stays as an empty file, because its name says where the open segment starts.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

OPEN_NAME = "events.jsonl"
CHUNK = 1 << 18


class Segment(NamedTuple):
    start: int
    end: int
    path: str


def closed_name(end: int) -> str:
    return f"events-{end:016d}.jsonl"


def closed_segments(folder: str) -> list[Segment]:
    found = []
    with suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name[7:-6].isdigit() and name == closed_name(end := int(name[7:-6])):
                with suppress(FileNotFoundError):  # Trimmed just now.
                    found.append(Segment(end - os.stat(f"{folder}/{name}").st_size, end, f"{folder}/{name}"))
    return sorted(found)


def whole_size(fd: int) -> int:
    """The file's size without a last record that is torn, or still being written."""
    end = os.fstat(fd).st_size
    while end:
        start = max(0, end - 4096)
        if cut := os.pread(fd, end - start, start).rfind(b"\n") + 1:
            return start + cut
        end = start
    return 0


class Snapshot:
    """The log's whole records at one moment. It stays readable while the daemon rotates the log."""

    def __init__(self, folder: str) -> None:
        while True:
            with ExitStack() as undo:
                closed = closed_segments(folder)
                try:
                    fd = os.open(f"{folder}/{OPEN_NAME}", os.O_RDONLY)
                except FileNotFoundError:
                    fd = os.open(os.devnull, os.O_RDONLY)
                undo.callback(os.close, fd)
                if closed[-1:] == closed_segments(folder)[-1:]:
                    base = closed[-1].end if closed else 0
                    current = Segment(base, base + whole_size(fd), f"{folder}/{OPEN_NAME}")
                    undo.pop_all()
                    break
        self._fds = {current: fd}
        self._segments = [*(segment for segment in closed if segment.end > segment.start), current]
        self.start, self.base, self.end = self._segments[0].start, base, current.end
        self.inode = os.fstat(fd).st_ino  # Of the open segment, which starts at `base`.

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._fds.values():
            os.close(fd)

    def _read(self, segment: Segment, position: int, size: int) -> bytes:
        """Empty if the segment has been trimmed meanwhile, wholly or in part."""
        if segment not in self._fds:
            if len(self._fds) > 1:
                os.close(self._fds.popitem()[1])
            try:
                fd = os.open(segment.path, os.O_RDONLY)
            except FileNotFoundError:
                return b""
            if os.fstat(fd).st_size != segment.end - segment.start:
                os.close(fd)
                return b""
            self._fds[segment] = fd
        return os.pread(self._fds[segment], min(size, segment.end - position), position - segment.start)

    def forward(self, position: int, chunk: int = CHUNK) -> Iterator[tuple[int, bytes]]:
        """Blocks that end with a whole record, each with its position. A jump in position is a trimmed gap."""
        for segment in self._segments:
            position, size = max(position, segment.start), chunk
            while position < segment.end and (data := self._read(segment, position, size)):
                if cut := data.rfind(b"\n") + 1:
                    yield position, data[:cut]
                    position, size = position + cut, chunk
                elif len(data) < size:
                    break
                else:
                    size *= 4

    def backward(self, stop: int) -> Iterator[tuple[int, bytes]]:
        """Blocks of whole records from the end back to the record at `stop`."""
        for segment in reversed(self._segments):
            first, end, size = max(stop, segment.start), segment.end, CHUNK // 8
            while end > first:
                start = max(first, end - size)
                if not (data := self._read(segment, start, end - start)):
                    return
                cut = 0 if start == first else data.find(b"\n") + 1
                if cut == len(data):
                    size *= 4
                else:
                    yield start + cut, data[cut:]
                    end, size = start + cut, CHUNK

    def _record_after(self, position: int) -> tuple[int, bytes]:
        """The first record that starts after `position`: its position, and a block that starts with it."""
        blocks = self.forward(position, 4096)
        at, data = next(blocks, (self.end, b""))
        cut = data.find(b"\n") + 1
        return (at + cut, data[cut:]) if cut < len(data) else next(blocks, (self.end, b""))

    def first_since(self, stamp: str, low: int, end: int) -> int:
        """The position of the first record from `low` on whose `ts` is not before `stamp`, or else `end`.

        It bisects all but a short stretch, so the records between the two must be in order of time.
        """
        key, first, high = b'{"ts":"' + stamp.encode(), low, end
        while high - low > 16384 and end - first > 2 * CHUNK:
            middle = (low + high) // 2
            at, data = self._record_after(middle)
            if at < end and data and data[: len(key)] < key:
                low = at
            else:
                high = middle
        for at, data in self.forward(low, 32768):
            for record in data.split(b"\n")[:-1]:
                if record >= key or at >= end:
                    return min(at, end)
                at += len(record) + 1
        return end
