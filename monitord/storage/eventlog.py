"""Appends to one event log, and rotates and trims its segments."""

import os
from contextlib import suppress

from monitord.paths import make_folder, private, replace_file
from monitord.storage.clock_steps import add_step
from monitord.storage.records import STAMP, Records
from monitord.storage.segments import OPEN_NAME, Segment, Snapshot, closed_name, closed_segments, whole_size


def write_records(fd: int, data: Records) -> int:
    """Append records, and return how many bytes of them are in the file. Safe in a thread.

    On a filling disk that is fewer than all. Whole records stay, as a reader may have seen them.
    """
    written = os.write(fd, data)
    if written == len(data):
        return written
    whole = bytes(data).rfind(b"\n", 0, written) + 1
    with suppress(OSError):  # Else the next append cuts it off.
        os.ftruncate(fd, os.fstat(fd).st_size - written + whole)
    return whole


class EventLog:
    __slots__ = ("base", "end", "folder", "kept", "latest", "session_id")

    def __init__(self, folder: str, session_id: str | None) -> None:
        self.folder = folder
        self.session_id = session_id
        self.latest: bytes | None = None  # The last record's `ts`, once that has been needed.
        self._find_closed()
        with suppress(FileNotFoundError):
            os.close(self._open(0))

    def _find_closed(self) -> None:
        closed = closed_segments(self.folder)
        self.base = self.end = closed[-1].end if closed else 0  # `base` is where the open segment starts.
        self.kept = sum(segment.end - segment.start for segment in closed)  # Bytes on disk.

    def _open(self, flags: int) -> int:
        """Open the last segment, and cut off a record that a crash or a full disk has torn.

        It is opened for each append: ten thousand sessions then hold no descriptor, and a log that
        someone has deleted or emptied simply starts again.
        """
        fd = private(f"{self.folder}/{OPEN_NAME}", os.O_RDWR | os.O_APPEND | flags)
        try:
            if (found := os.lseek(fd, 0, os.SEEK_END)) != self.end - self.base:
                if (size := whole_size(fd)) < found:
                    os.ftruncate(fd, size)
                self.kept += self.base + size - self.end
                self.end = self.base + size
        except BaseException:
            os.close(fd)
            raise
        return fd

    def open_to_append(self) -> int:
        try:
            return self._open(0)
        except FileNotFoundError:  # The closed segments may be gone too, and readers count from those.
            make_folder(self.folder)
            self._find_closed()
            return self._open(os.O_CREAT)

    def note_time(self, position: int, ts: bytes, reached: bytes) -> None:
        """Call before appending records of this time. `reached` is how far the clock got before it was set back."""
        if self.latest is None:
            with Snapshot(self.folder) as snapshot:
                _, block = next(snapshot.backward(snapshot.start), (0, b""))
            last = block[block.rfind(b"\n", 0, -1) + 1 :]
            self.latest = last[STAMP] if last.startswith(b'{"ts":"') else b""
        if ts < (before := max(self.latest, reached)):
            add_step(self.folder, position, before, ts)
        self.latest = ts

    def grew(self, written: int) -> None:
        self.end += written
        self.kept += written

    def rotate(self) -> None:
        os.close(self.open_to_append())
        if self.end > self.base:
            os.rename(f"{self.folder}/{OPEN_NAME}", f"{self.folder}/{closed_name(self.end)}")
            self.base = self.end
            os.close(self._open(os.O_CREAT))

    def trim(self, keep: int = 0) -> tuple[int, int]:
        """Drop the oldest segment, but not the log's last `keep` bytes. Returns how much went, and up to where."""
        if self.kept == self.end - self.base:
            self.rotate()
        full = [segment for segment in closed_segments(self.folder) if segment.end > segment.start]
        self.kept = self.end - self.base + sum(segment.end - segment.start for segment in full)
        if not full:
            return 0, self.base
        oldest = full[0]
        left = _cut_to(oldest, keep - (self.end - oldest.end))
        if not left and oldest.end == self.base:
            try:
                replace_file(oldest.path, b"")  # Whoever has it open can read on.
            except OSError:  # No inode is free.
                os.truncate(oldest.path, 0)
        elif not left:
            os.unlink(oldest.path)
        with suppress(FileNotFoundError):  # What an earlier trim left as an empty file.
            os.unlink(f"{self.folder}/{closed_name(oldest.start)}")
        self.kept -= (size := oldest.end - left - oldest.start)
        return size, oldest.end - left


def _cut_to(segment: Segment, size: int) -> int:
    """Keep only the whole records within a segment's last bytes, and return their size. 0 leaves it as it was."""
    if not 0 < size < segment.end - segment.start:
        return 0
    with open(segment.path, "rb") as file:
        file.seek(-size, os.SEEK_END)
        records = file.read().partition(b"\n")[2]
    try:
        replace_file(segment.path, records)
    except OSError:  # On a full disk, the copy has no room.
        return 0
    return len(records)
