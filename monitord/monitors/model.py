"""A monitor as the ledger holds it."""

import sqlite3
from typing import Any

import msgspec

from monitord.awake import AwakeClock
from monitord.clock import iso, iso_or_none, span
from monitord.monitors.followup import Pace
from monitord.process.child import signal_name
from monitord.sessions.model import Json, dump
from monitord.storage.ledger import Ledger
from monitord.text import harmless, one_line

RESULT_OUTPUT = 2000  # Characters of each stream.

MIGRATIONS = [
    """
    CREATE TABLE monitors (
        id TEXT PRIMARY KEY,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        target_id TEXT NOT NULL,
        state TEXT NOT NULL,
        spec TEXT NOT NULL,
        record TEXT NOT NULL
    );
    -- These prevent a scan of every monitor there has been, for a session's list and for what it waits on.
    CREATE INDEX monitors_by_session ON monitors (session_id, state);
    CREATE INDEX monitors_running ON monitors (target_id) WHERE state = 'running';
    """
]


class Spec(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What was asked for. It never changes."""

    command: str
    description: str
    cwd: str
    started_at: float
    deadline: float | None  # In awake time. None if it is persistent.
    restart: bool
    on_line: tuple[str, ...]
    match_stderr: bool
    once: bool
    on_exit: bool
    on_silence: float | None
    message: str | None
    cooldown: float | None
    kill_after: float
    line_buffer: bool
    conversation_id: str | None
    no_sandbox: bool = False

    @property
    def triggers(self) -> list[str]:
        streams = "a line" if self.match_stderr else "a stdout line"
        found = [f"{streams} matches {one_line(source, 100)}" for source in self.on_line]
        found += [f"it is silent for {span(self.on_silence)}"] if self.on_silence else []
        return [*found, "it ends"] if self.on_exit else found


class Record(msgspec.Struct, kw_only=True):
    """What has happened so far. `ended_at` is by the wall clock, and the other times are awake time."""

    pid: int | None = None
    exit_code: int | None = None
    ended_at: float | None = None
    lines: int = 0  # Of the runs that have ended.
    matches: int = 0
    pace: Pace = Pace()
    switched_off: tuple[str, ...] = ()
    stderr_seen: bool = False  # Nothing more is to be learnt from searching stderr without --match-stderr.
    quiet: bool = False  # The present quiet spell has been reported.
    run_started_at: float = 0.0
    restarts: int = 0
    restart_at: float | None = None
    restart_pause: float = 0.0
    last_output: tuple[str, str] = ("", "")  # The ends of stdout and stderr, of the last run that ended.
    survivors: tuple[str, ...] = ()


class Monitor(msgspec.Struct):
    id: str
    session_id: str
    target_id: str  # The session that gets its follow-ups.
    state: str
    spec: Spec
    record: Record

    @classmethod
    def from_row(cls, row: sqlite3.Row) -> Monitor:
        spec, record = (
            msgspec.json.decode(row["spec"], type=Spec),
            msgspec.json.decode(row["record"], type=Record),
        )
        return cls(row["id"], row["session_id"], row["target_id"], row["state"], spec, record)

    @classmethod
    def find(cls, ledger: Ledger, monitor_id: str) -> Monitor | None:
        row = ledger.one("SELECT * FROM monitors WHERE id = ?", monitor_id)
        return cls.from_row(row) if row else None

    def insert(self, ledger: Ledger) -> None:
        values: tuple[Any, ...] = (self.id, self.session_id, self.target_id, self.state)
        ledger.execute(
            "INSERT INTO monitors VALUES (?, ?, ?, ?, ?, ?)", *values, dump(self.spec), dump(self.record)
        )

    def save(self, ledger: Ledger) -> None:
        ledger.execute(
            "UPDATE monitors SET state = ?, record = ? WHERE id = ?", self.state, dump(self.record), self.id
        )

    @property
    def name(self) -> str:
        return f"{self.id} ({one_line(self.spec.description)})"

    def result(self, awake: AwakeClock, output: tuple[str, str]) -> Json:
        """For the judge of a goal."""
        kept = ("id", "state", "exitCode", "signal", "matches", "startedAt", "endedAt")
        return {
            **{key: value for key, value in self.shown(awake).items() if key in kept},
            "description": one_line(self.spec.description, 500),
            "command": one_line(self.spec.command, 500),
            "stdout": harmless(output[0][-RESULT_OUTPUT:]),
            "stderr": harmless(output[1][-RESULT_OUTPUT:]),
        }

    def shown(self, awake: AwakeClock, lines_of_this_run: int = 0) -> Json:
        spec, record = self.spec, self.record
        return {
            "id": self.id,
            "sessionId": self.session_id,
            "description": spec.description,
            "command": spec.command,
            "state": self.state,
            "pid": record.pid,
            "exitCode": record.exit_code,
            "signal": signal_name(record.exit_code),
            "lines": record.lines + lines_of_this_run,
            "matches": record.matches,
            "startedAt": iso(spec.started_at),
            "deadline": iso_or_none(spec.deadline and awake.to_wall(spec.deadline)),
            "endedAt": iso_or_none(record.ended_at),
            "cwd": spec.cwd,
            "persistent": spec.deadline is None,
            "onLine": spec.on_line,
            "once": spec.once,
            "switchedOff": record.switched_off,
            "wakesWhen": spec.triggers,
            "deliverTo": self.target_id,
            "restarts": record.restarts,
            "restartAt": iso_or_none(record.restart_at and awake.to_wall(record.restart_at)),
            "noSandbox": spec.no_sandbox,
            "survivors": record.survivors,
        }
