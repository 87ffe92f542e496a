"""Schedules and their history in the ledger."""

import sqlite3
from collections.abc import Iterator

import msgspec
import orjson

from monitord.clock import iso
from monitord.errors import NotFound, Refused
from monitord.scheduler.model import MIGRATIONS, Progress, Schedule, Spec, Work
from monitord.scheduler.timing import Slots
from monitord.sessions.core import Core
from monitord.sessions.model import Json, dump

MAX_SCHEDULES = 100_000
RUNS_KEPT = 10_000
_PAGE = 50


def _schedule(row: sqlite3.Row) -> Schedule:
    decode = msgspec.json.decode
    return Schedule(
        row["id"], row["name"], decode(row["spec"], type=Spec), decode(row["progress"], type=Progress)
    )


class Store:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ledger = core.ledger
        self.opened_at = core.clock.now()
        core.ledger.migrate("scheduler", MIGRATIONS)

    def where(self, clause: str, *params: object) -> list[Schedule]:
        return [
            _schedule(row) for row in self._ledger.all(f"SELECT * FROM schedules WHERE {clause}", *params)
        ]

    def pages(self, clause: str = "1", *params: object) -> Iterator[list[Schedule]]:
        """Matching schedules by name, a few at a time, so that a caller can let other tasks run."""
        after = ""
        while page := self.where(f"({clause}) AND name > ? ORDER BY name LIMIT {_PAGE}", *params, after):
            yield page
            after = page[-1].name

    def find(self, name: str) -> Schedule | None:
        return next(iter(self.where("name = ?", name)), None)

    def get(self, name: str) -> Schedule:
        if schedule := self.find(name):
            return schedule
        raise NotFound(f"There is no schedule {name[:140]!r}.", "See `monitord schedule list`.")

    def earliest(self) -> float | None:
        due: float | None = self._ledger.value("SELECT min(due_at) FROM schedules WHERE due_at IS NOT NULL")
        return due

    def insert(self, name: str, spec: Spec, next_at: float | None) -> Schedule:
        if self.find(name):
            raise Refused(f"Schedule {name} already exists.", "Update or remove it, or choose another name.")
        if self._ledger.value("SELECT count(*) FROM schedules") >= MAX_SCHEDULES:
            raise Refused(f"There are already {MAX_SCHEDULES:,} schedules, the limit.", "Remove some.")
        row = self._ledger.execute(
            "INSERT INTO schedules (name, kind, progress, spec) VALUES (?, '', '', '')", name
        )
        assert row.lastrowid
        schedule = Schedule(row.lastrowid, name, spec, Progress(next_at))
        self.save_spec(schedule)
        self.save(schedule)
        return schedule

    def save_spec(self, schedule: Schedule) -> None:
        spec = schedule.spec
        self._ledger.execute(
            "UPDATE schedules SET owner = ?, kind = ?, session_id = ?, spec = ? WHERE id = ?",
            *(spec.owner, spec.aim.kind, schedule.session_id, dump(spec), schedule.id),
        )

    def save(self, schedule: Schedule) -> None:
        progress = schedule.progress
        self._ledger.execute(
            "UPDATE schedules SET due_at = ?, held_by = ?, progress = ? WHERE id = ?",
            *(schedule.next_at, progress.held_by, dump(progress), schedule.id),
        )

    def delete(self, schedule: Schedule) -> None:
        self._ledger.execute("DELETE FROM schedules WHERE id = ?", schedule.id)

    def record(
        self,
        schedule: Schedule,
        slots: Slots,
        outcome: str,
        reason: str | None = None,
        *,
        work: Work | None = None,
        detail: str | None = None,
    ) -> None:
        """Write what became of some slots to the history and to an event log."""
        core = self._core
        number = schedule.progress.runs = schedule.progress.runs + 1
        run = {
            "schedule": schedule.name,
            "number": number,
            "outcome": outcome,
            "reason": reason,
            "slot": iso(slots.last),
            "firstSlot": iso(slots.first),
            "count": slots.count,
            "at": iso(core.clock.now()),
            "sessionId": work and work.session_id,
            "messageId": work and work.message_id,
            "runId": work and work.id,
            "detail": detail,
        }
        self._ledger.execute("INSERT INTO schedule_runs VALUES (?, ?, ?)", schedule.id, number, dump(run))
        if number > RUNS_KEPT:
            # A client makes up a key for each `run`, only to send it again at once, so that one keeps no record.
            self._ledger.execute(
                "DELETE FROM schedule_keys WHERE schedule_id = ? AND number = ? AND key GLOB 'auto-*'",
                *(schedule.id, number - RUNS_KEPT),
            )
            self._ledger.execute(
                "DELETE FROM schedule_runs WHERE schedule_id = ?1 AND number = ?2 AND NOT EXISTS"
                " (SELECT 1 FROM schedule_keys WHERE schedule_id = ?1 AND number = ?2)",
                *(schedule.id, number - RUNS_KEPT),
            )
        session = core.sessions.find((work and work.session_id) or schedule.session_id or "")
        log = session.id if session and session.state != "closed" else None
        core.logs.emit(log, "schedule.fired" if outcome == "fired" else "schedule.skipped", **run)

    def runs(self, schedule: Schedule, limit: int) -> list[Json]:
        """The latest `limit` records, oldest first."""
        rows = self._ledger.all(
            "SELECT shown FROM schedule_runs WHERE schedule_id = ? ORDER BY number DESC LIMIT ?",
            *(schedule.id, limit),
        )
        return [orjson.loads(row[0]) for row in reversed(rows)]

    def claim_key(self, schedule: Schedule, key: str) -> bool:
        """False if the key has been used before."""
        insert = "INSERT OR IGNORE INTO schedule_keys VALUES (?, ?, NULL)"
        return bool(self._ledger.execute(insert, schedule.id, key).rowcount)

    def settle_keys(self, schedule: Schedule, key: str | None = None) -> None:
        """Tie one key, or all whose slots were waiting, to the latest record."""
        self._ledger.execute(
            "UPDATE schedule_keys SET number = ?1 WHERE schedule_id = ?2 AND number IS NULL"
            " AND (?3 IS NULL OR key = ?3)",
            *(schedule.progress.runs, schedule.id, key),
        )

    def run_of_key(self, schedule: Schedule, key: str) -> Json | None:
        shown = self._ledger.value(
            "SELECT shown FROM schedule_keys JOIN schedule_runs USING (schedule_id, number)"
            " WHERE schedule_id = ? AND key = ?",
            *(schedule.id, key),
        )
        return orjson.loads(shown) if shown else None

    def forget_key(self, schedule: Schedule, key: str) -> None:
        with self._ledger.transaction(sync=False):
            self._ledger.execute(
                "DELETE FROM schedule_keys WHERE schedule_id = ? AND key = ?", schedule.id, key
            )
