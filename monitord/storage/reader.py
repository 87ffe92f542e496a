"""Reads an event log from its files, with or without a daemon."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from monitord.errors import NotFound
from monitord.paths import Paths
from monitord.storage.clock_steps import first_since
from monitord.storage.filters import Filter
from monitord.storage.records import encode_event
from monitord.storage.segments import OPEN_NAME, Snapshot

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05


def parse(block: bytes) -> list[dict[str, Any]]:
    """A record that a power cut or an editor has damaged is left out."""
    try:
        events: list[dict[str, Any]] = orjson.loads(b"[" + block[:-1].replace(b"\n", b",") + b"]")
    except orjson.JSONDecodeError:
        records = block.split(b"\n")[:-1]
        return [event for record in records for event in parse(record + b"\n")] if len(records) > 1 else []
    return events


def pauses() -> Iterator[float]:
    """How long a follower waits between looks, from the last time that it found something."""
    pause = _SHORTEST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)


class LogReader:
    """Gives blocks of whole records. `position` is past every block that has been given."""

    def __init__(
        self,
        paths: Paths,
        session_id: str | None,
        wanted: Filter | None = None,
        *,
        tail: int | None = None,
        since: float | None = None,
        position: int | None = None,
        on_gap: Callable[[int], object] = lambda size: None,
    ) -> None:
        self.folder = paths.log_folder(session_id)
        self.path = os.path.join(self.folder, OPEN_NAME)
        if session_id is not None and (
            session_id[:1] in "." or "/" in session_id or not os.path.isdir(self.folder)
        ):
            raise NotFound(f"There is no session {session_id[:140]!r}.", "See `monitord sessions list`.")
        self._wanted, self._on_gap = wanted or Filter(), on_gap
        self._ends = Filter(types=["session.closed", "log.trimmed"])
        self._monitor_ends = Filter(self._wanted.monitor, ["monitor.ended"]) if self._wanted.monitor else None
        self.ended = False  # The session, or the monitor that is asked for, has written its last event.
        self.base = self.inode = 0  # Of the open segment, when it was last read.
        with Snapshot(self.folder) as snapshot:
            self.position = snapshot.start if position is None else position
            if position is None and since is not None:
                self.position = first_since(snapshot, self.folder, max(since, 0), time.time())
            if position is None and tail is not None:
                self.position = self._last(snapshot, tail)

    def _last(self, snapshot: Snapshot, count: int) -> int:
        """The position of the first of the last `count` wanted records."""
        if not count:
            return snapshot.end
        for at, block in snapshot.backward(self.position):
            records = self._wanted.select(block).split(b"\n")[:-1]
            if len(records) >= count:
                start = len(block)
                for record in reversed(records[-count:]):
                    start = block.rfind(record + b"\n", 0, start)
                return at + start
            count -= len(records)
        return self.position

    def look_for_end(self) -> None:
        """Set `ended` if the end is already in the log. Call before following."""
        of_monitor = Filter(self._wanted.monitor, ["monitor"]) if self._wanted.monitor else None
        with Snapshot(self.folder) as snapshot:
            for _, block in snapshot.backward(snapshot.start):
                self._note_end(block)
                if not of_monitor or of_monitor.select(block):
                    return
            if of_monitor and not snapshot.start:
                raise NotFound(
                    f"This log has no monitor {of_monitor.monitor!r}.",
                    "See `monitord sessions monitor list S --all`.",
                )

    def _note_end(self, block: bytes) -> None:
        ends = (
            parse(self._monitor_ends.select(block))
            if self._monitor_ends and b"monitor.ended" in block
            else []
        )
        last = self._ends.select(block[block.rfind(b"\n", 0, -1) + 1 :])
        closed = b'"session.closed"' in last or b'"closed":true' in last
        self.ended |= closed or any(not event["restartAt"] for event in ends)

    def accept(self, at: int, block: bytes) -> bytes:
        """Move past a block that was read at the position `at`, and return what is wanted of it."""
        if (gap := at - self.position) > 0:
            self._on_gap(gap)
        self.position = at + len(block)
        self._note_end(block)
        return self._wanted.select(block)

    def read(self) -> Iterator[bytes]:
        """All that the log holds now."""
        with Snapshot(self.folder) as snapshot:
            self.base, self.inode = snapshot.base, snapshot.inode
            self.position = min(self.position, snapshot.end)  # Someone has cut the log.
            for at, block in snapshot.forward(self.position):
                if at > self.position:
                    gap = encode_event(
                        time.time(), "log.trimmed", {"bytes": at - self.position, "position": at, "gap": True}
                    )
                    yield self._wanted.select(gap)
                if selected := self.accept(at, block):
                    yield selected

    def has_news(self) -> bool:
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            self.ended |= not os.path.isdir(self.folder) and self.position > 0  # Pruned.
            return True
        return found.st_ino != self.inode or self.base + found.st_size != self.position

    def follow(self) -> Iterator[bytes]:
        """Like `read`, until the session or the monitor has ended. An empty block means "nothing new just now"."""
        self.look_for_end()
        while True:
            ended = self.ended
            yield from self.read()
            if ended:
                return
            for pause in pauses():
                yield b""
                time.sleep(pause)
                if self.has_news() or self.ended:
                    break
