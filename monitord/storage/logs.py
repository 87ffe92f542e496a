"""All the event logs: each record written exactly once, within the disk limits.

A log and the ledger cannot commit together, so two things bridge a crash between them:

- An *event* goes into the ledger's outbox with the change that it reports, and into the log after the commit.
  At start, those that the log lacks are written.
- A command's *output* is too much for the ledger. A *tally* says how many of its records the log held at some
  position. At start the rest are counted, and the command's reader skips that many.
"""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio

from monitord.clock import HOUR, Clock, stamp
from monitord.paths import Paths
from monitord.storage.backlog import Backlog
from monitord.storage.config import ConfigFile
from monitord.storage.disk import no_space
from monitord.storage.eventlog import EventLog, write_records
from monitord.storage.ledger import Ledger
from monitord.storage.records import OUTPUT_HEAD, STAMP, Records, encode_event
from monitord.storage.segments import Snapshot
from monitord.storage.trimming import SMALL_LOG, Trimming, segment_size
from monitord.timer import Timer

_MIGRATIONS = [
    """
    CREATE TABLE outbox (seq INTEGER PRIMARY KEY, session_id TEXT, position INTEGER NOT NULL, record BLOB NOT NULL);
    CREATE TABLE tallies (
        source TEXT PRIMARY KEY,
        session_id TEXT NOT NULL,
        position INTEGER NOT NULL,
        stdout INTEGER NOT NULL DEFAULT 0,
        stderr INTEGER NOT NULL DEFAULT 0
    );
    """
]
_SAVE_TALLIES_EVERY = 16 << 20  # Bounds what a start must count.
_CRAMPED = 256 << 20
_FILLS_A_QUOTA = 32 << 20  # Logs that are smaller than this are not why a quota was reached.

Tally = dict[str, int]  # Records in the log, by stream.


class Logs:
    def __init__(self, paths: Paths, ledger: Ledger, clock: Clock, timer: Timer, config: ConfigFile) -> None:
        self._paths, self._ledger, self._clock, self._timer, self._config = (
            paths,
            ledger,
            clock,
            timer,
            config,
        )
        self._logs: dict[str | None, EventLog] = {}
        self._total = 0
        self._pending: dict[str | None, list[tuple[int, bytes]]] = {}  # Committed, not yet in the log.
        self._written: list[tuple[int]] = []  # In the log, still in the outbox.
        self._tallies: defaultdict[str | None, dict[str, Tally]] = defaultdict(dict)
        self._saved_at: dict[str | None, int] = {}
        self._writer = ThreadPoolExecutor(1, "monitord-log")
        self._backlog: Backlog | None = None
        self._disk = ledger.disk
        self._trimming = Trimming[EventLog]()
        self._free = self._disk.free()  # At the last look.
        self._unseen = self._spent = 0  # Written since then, and what the reserve had given out by then.
        self._quota: tuple[int, float] | None = (
            None  # The size of the logs at which one was reached, and when.
        )
        self._skew = timer.awake.known_skew
        self._reached = b""  # How far the clock had got when it was last set back.
        self._stepped: set[str | None] = set()  # The logs that have been written since.
        # It is given the session, the bytes dropped, the position after them, and whether the disk was the reason.
        self.on_trim: Callable[[str | None, int, int, bool], object] = lambda *facts: None
        ledger.migrate("logs", _MIGRATIONS)
        ledger.on_begin = self._clear_outbox
        with suppress(FileNotFoundError):
            for entry in os.scandir(paths.join("sessions")):
                if entry.is_dir():
                    self._log(entry.name)
        self._recover_tallies()
        self._recover_outbox()
        self._disk.refill()

    @property
    def has_sessions(self) -> bool:
        return any(self._logs)

    @property
    def cramped(self) -> bool:
        """Whether the disk has so little room that output should not linger in spools."""
        return self._free < _CRAMPED or self._disk.full

    def _log(self, session_id: str | None) -> EventLog:
        if self._backlog and self._backlog.log.session_id == session_id:
            self._catch_up()
        if session_id not in self._logs:
            self._logs[session_id] = EventLog(self._paths.log_folder(session_id), session_id)
            self._total += self._logs[session_id].kept
        return self._logs[session_id]

    def emit(self, session_id: str | None, kind: str, /, **fields: object) -> None:
        """Log an event if and when the open transaction commits. With no session it goes to the daemon's log."""
        if not self._ledger.in_transaction:
            with self._ledger.transaction():
                return self.emit(session_id, kind, **fields)
        record = encode_event(self._clock.now(), kind, fields)
        position = self._log(session_id).end
        seq = self._ledger.execute(
            "INSERT INTO outbox VALUES (NULL, ?, ?, ?)", session_id, position, record
        ).lastrowid
        assert seq is not None
        self._ledger.after_commit(
            lambda: self._pending.setdefault(session_id, []).append((seq, record)), first=True
        )
        self._ledger.after_commit(lambda: self._flush_or_retry(session_id))

    def _clear_outbox(self) -> None:
        if written := self._written[:]:
            self._ledger.execute_many("DELETE FROM outbox WHERE seq = ?", written)
            self._ledger.after_commit(lambda: self._written.__delitem__(slice(len(written))), first=True)

    def _flush_or_retry(self, session_id: str | None) -> None:
        try:
            self._flush(session_id)
        except OSError:
            self._timer.set(("outbox", session_id), self._clock.now(), lambda: self._flush(session_id))

    def _flush(self, session_id: str | None) -> None:
        while pending := self._pending.get(session_id):
            self._disk.insist(self._append_events, session_id, pending, size=len(pending[0][1]))
        self._pending.pop(session_id, None)

    def _append_events(self, session_id: str | None, pending: list[tuple[int, bytes]]) -> None:
        """Append the first of them, as far as they are in order of time."""
        records = [pending[0][1]]
        for _, record in pending[1:]:
            if record[STAMP] < records[-1][STAMP]:
                break
            records.append(record)
        landed = self._append(session_id, b"".join(records), len(records))
        if landed:
            self._logs[session_id].latest = records[landed - 1][STAMP]
        self._written += [(seq,) for seq, _ in pending[:landed]]
        del pending[:landed]
        if landed < len(records):
            raise no_space()

    def look_at_clock(self) -> None:
        """A log may be quiet for long after the clock is set back, and must then still note how far that had got."""
        skew = self._timer.awake.skew
        if skew < self._skew - 1:
            self._reached = stamp(self._clock.now() + self._skew - skew).encode()
            self._stepped.clear()
        self._skew = skew

    def _note_time(self, log: EventLog, position: int, data: Records) -> None:
        self.look_at_clock()
        reached = b"" if log.session_id in self._stepped else self._reached
        log.note_time(position, bytes(data[STAMP]), reached)
        if reached:
            self._stepped.add(log.session_id)

    def _segment_bytes(self) -> int:
        return min(self._config.last.logs.segment_bytes, segment_size(self._free))

    def _prepare(self, log: EventLog, size: int) -> int:
        """Open the log for an append of this size."""
        kept = log.kept
        try:
            if log.end - log.base + size > self._segment_bytes():
                log.rotate()
            return log.open_to_append()
        finally:
            if log.kept != kept:  # Someone has cut the log, so the saved positions mean nothing.
                self._total += log.kept - kept
                self._saved_at[log.session_id] = -_SAVE_TALLIES_EVERY

    def _account(self, log: EventLog, data: Records, count: int, written: int) -> int:
        """Returns how many of the `count` records in `data` have landed."""
        limits = self._config.last.logs
        log.grew(written)
        self._total += written
        self._trimming.grew(log, written)
        self._unseen += written
        if self._unseen > min(segment_size(self._free) // 2, _SAVE_TALLIES_EVERY):
            self._timer.set("disk", 0, self.look_at_disk)
        if (
            log.kept > limits.session_bytes
            or self._total > limits.total_bytes
            or log.end - self._saved_at.get(log.session_id, log.end) > _SAVE_TALLIES_EVERY
        ):
            self._timer.set(("tidy", log.session_id), 0, lambda: self._tidy(log))
        return count if written == len(data) else bytes(data).count(b"\n", 0, written)

    def _append(self, session_id: str | None, data: Records, count: int) -> int:
        log = self._log(session_id)
        fd = self._prepare(log, len(data))
        try:
            self._note_time(log, log.end, data)
            return self._account(log, data, count, write_records(fd, data))
        finally:
            os.close(fd)

    def write_output(self, session_id: str, source: str, stream: str, data: Records, count: int) -> None:
        """Append `count` output records. If this raises, the tally says how many got in."""
        self._flush(session_id)
        landed = self._append(session_id, data, count)
        self.tally(session_id, source)[stream] += landed
        if landed < count:
            raise no_space()

    def write_behind(
        self, session_id: str, source: str, stream: str, after: int, data: Records, count: int
    ) -> int | None:
        """Have a thread append records that follow the stream's first `after`. The tally will tell if they land.

        Returns the tally so far, or None if they would not follow on, and so are left to `write_output`.
        """
        backlog, log = self._backlog, self._logs.get(session_id)
        full = backlog and backlog.end - backlog.log.base + len(data) > self._segment_bytes()
        if backlog and (backlog.log is not log or backlog.short or full):
            self._catch_up()
        tally, promised = self._tallies[session_id][source], self._backlog.promised if self._backlog else {}
        if not log or session_id in self._pending or promised.get((source, stream), tally[stream]) != after:
            return None
        self._backlog = self._backlog or Backlog(log, self._prepare(log, len(data)), self._writer)
        self._note_time(log, self._backlog.end, data)
        self._backlog.promised[source, stream] = after + count

        def landed(written: int) -> None:
            tally[stream] += self._account(log, data, count, written)

        self._backlog.add(data, landed)
        return tally[stream]

    def _catch_up(self) -> None:
        """Wait for the thread. Nothing else looks at its log, or at a tally, before that."""
        if backlog := self._backlog:
            self._backlog = None
            backlog.finish()

    def close(self) -> None:
        self._catch_up()
        self._writer.shutdown()

    def open_tally(self, session_id: str, source: str) -> None:
        position = self._log(session_id).end
        self._ledger.execute("REPLACE INTO tallies VALUES (?, ?, ?, 0, 0)", source, session_id, position)

        def opened() -> None:
            self._tallies[session_id][source] = {"stdout": 0, "stderr": 0}
            self._saved_at.setdefault(session_id, position)

        self._ledger.after_commit(opened, first=True)

    def tally(self, session_id: str, source: str) -> Tally:
        self._catch_up()
        return self._tallies[session_id][source]

    def close_tally(self, session_id: str, source: str) -> None:
        def closed() -> None:
            self._tallies[session_id].pop(source, None)
            if not self._tallies[session_id]:
                del self._tallies[session_id]
                self._saved_at.pop(session_id, None)

        self._ledger.execute("DELETE FROM tallies WHERE source = ?", source)
        self._ledger.after_commit(closed, first=True)

    def _save_tallies(self, log: EventLog) -> None:
        """Also empties the outbox of what is written, so afterwards no recovery needs the log so far."""
        tallies, end = self._tallies.get(log.session_id, {}), log.end
        with self._ledger.transaction(sync=False):
            self._ledger.execute_many(
                "UPDATE tallies SET position = ?, stdout = ?, stderr = ? WHERE source = ?",
                [(end, tally["stdout"], tally["stderr"], source) for source, tally in tallies.items()],
            )
        if tallies:
            self._saved_at[log.session_id] = end

    def _tidy(self, grown: EventLog) -> None:
        self._catch_up()
        limits = self._config.last.logs
        self._save_tallies(grown)
        while grown.kept > limits.session_bytes or self._total > limits.total_bytes:
            log = (
                grown
                if grown.kept > limits.session_bytes
                else max(self._logs.values(), key=lambda it: it.kept)
            )
            if log.kept < 4096:  # The event that reports a trim would replace what was gained.
                break
            self._trim(log, for_disk=False)

    def _trim(self, log: EventLog, *, for_disk: bool) -> int:
        """Returns how much smaller the logs have become."""
        self._catch_up()
        self._save_tallies(log)
        kept = log.kept
        try:
            size, position = self._disk.insist(log.trim, SMALL_LOG // 2 if for_disk else 0)
        finally:
            self._total += log.kept - kept
        self._trimming.trimmed(gained := kept - log.kept)
        if size:
            self.on_trim(log.session_id, size, position, for_disk)
        return gained

    def _room(self) -> int:
        """What is free. A quota shows only when it is reached, so for an hour the logs' size at that time counts."""
        now, free = time.monotonic(), self._disk.free()
        if self._quota and now - self._quota[1] > HOUR:
            self._quota = None
        if self._disk.over_quota and self._total > _FILLS_A_QUOTA:
            self._quota = self._total, now
        if self._disk.over_quota:
            return 0
        return min(free, max(self._quota[0] - self._total, 0)) if self._quota else free

    def look_at_disk(self, flooded: str | None = None) -> None:
        """Trim logs if the disk is short, and refill the reserve. `flooded` is a log whose flood has found it full."""
        disk, trimming = self._disk, self._trimming
        trimming.grew(None, disk.spent - self._spent)
        self._unseen, self._spent, self._free = 0, disk.spent, self._room()
        disk.refill()
        trimming.look(self._total, self._free)
        if flooded:
            trimming.floods(self._log(flooded))
        # What a trim frees is added up, because some file systems show it only seconds later.
        while log := trimming.choose(self._logs.values(), self._total, self._free):
            if (gained := self._trim(log, for_disk=True)) <= 0:
                break
            self._free += gained
            disk.refill()

    def _drop(self, session_id: str) -> str:
        """Stop keeping a log, and return its folder."""
        self._catch_up()
        self._written += [(seq,) for seq, _ in self._pending.pop(session_id, [])]
        self._stepped.discard(session_id)
        if log := self._logs.pop(session_id, None):
            self._total -= log.kept
            self._trimming.forget(log)
        return self._paths.log_folder(session_id)

    def delete(self, session_id: str) -> None:
        shutil.rmtree(self._drop(session_id), ignore_errors=True)

    async def delete_many(self, session_ids: Iterable[str]) -> None:
        """Like `delete`, in a thread. Follow it with `forget`, in the transaction that deletes each session."""
        folders = [self._drop(session_id) for session_id in session_ids]
        await anyio.to_thread.run_sync(lambda: [shutil.rmtree(it, ignore_errors=True) for it in folders])
        self._disk.refill()

    def forget(self, session_id: str) -> None:
        """Delete what has been logged since `delete_many`."""
        if session_id in self._logs:
            self.delete(session_id)

    def _recover_tallies(self) -> None:
        positions: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        for source, session_id, position, stdout, stderr in self._ledger.all("SELECT * FROM tallies"):
            self._tallies[session_id][source] = {"stdout": stdout, "stderr": stderr}
            positions[session_id][source.encode()] = position
        for session_id, since in positions.items():
            log, tallies = self._log(session_id), self._tallies[session_id]
            self._saved_at[session_id] = min(since.values())
            with Snapshot(log.folder) as snapshot:
                for at, data in snapshot.forward(min(since.values())):
                    for found in OUTPUT_HEAD.finditer(data):
                        if at + found.start() >= since.get(found[1], log.end):
                            tallies[found[1].decode()][found[2].decode()] += 1
            if max(since.values()) > log.end:  # The log was cut, and new records would land before them.
                self._save_tallies(log)

    def _recover_outbox(self) -> None:
        searched: dict[str | None, int] = {}
        for seq, session_id, position, record in self._ledger.all("SELECT * FROM outbox ORDER BY seq"):
            with Snapshot(self._paths.log_folder(session_id)) as snapshot:
                for at, data in snapshot.forward(max(position, searched.get(session_id, 0))):
                    if (found := (b"\n" + data).find(b"\n" + record)) >= 0:
                        searched[session_id] = at + found + len(record)
                        self._written.append((seq,))
                        break
                else:
                    self._pending.setdefault(session_id, []).append((seq, record))
        for session_id in list(self._pending):
            self._flush_or_retry(session_id)
