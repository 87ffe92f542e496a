"""The nouns of the ledger, and its tables."""

import os
from typing import Any

import msgspec

Json = dict[str, Any]

STAND_IN = "fleet"  # The runner of a session whose queue holds the messages for one on another host.

MIGRATIONS = [
    """
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY,
        runner TEXT NOT NULL,
        options TEXT NOT NULL,
        cwd TEXT NOT NULL,
        state TEXT NOT NULL,
        created_by TEXT,
        created_at REAL NOT NULL,
        closed_at REAL,
        max_turns_per_hour INTEGER NOT NULL,
        turn_timeout REAL NOT NULL,
        brake_group TEXT NOT NULL,
        queued INTEGER NOT NULL DEFAULT 0,
        closes_when_idle INTEGER NOT NULL DEFAULT 0
    );
    -- Prevents two sessions from sharing a folder on a file system that ignores case.
    CREATE UNIQUE INDEX sessions_by_folder ON sessions (id COLLATE NOCASE);
    -- Prevents a scan of all sessions each time that one of a schedule's closes.
    CREATE INDEX sessions_spent ON sessions (brake_group, closed_at) WHERE closes_when_idle;

    CREATE TABLE environments (
        owner TEXT PRIMARY KEY,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        variables TEXT NOT NULL
    );
    CREATE INDEX environments_by_session ON environments (session_id);

    CREATE TABLE messages (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        origin TEXT NOT NULL,
        run_at REAL NOT NULL,
        created_at REAL NOT NULL,
        state TEXT NOT NULL,
        conversation_id TEXT NOT NULL,
        key TEXT,
        source TEXT,
        attempts INTEGER NOT NULL DEFAULT 0,
        failing_since REAL,
        retry_at REAL,
        error TEXT,
        data TEXT NOT NULL,
        text TEXT NOT NULL
    );
    -- These two prevent a scan of a long queue for its head, and for its head while the brake is on.
    CREATE INDEX messages_in_order ON messages (session_id, state, run_at);
    CREATE INDEX messages_from_people ON messages (session_id, state, run_at) WHERE origin = 'user';
    -- Prevents a repeated key from making a second message.
    CREATE UNIQUE INDEX messages_by_key ON messages (session_id, key) WHERE key IS NOT NULL;
    CREATE INDEX messages_by_source ON messages (source, state) WHERE source IS NOT NULL;

    -- These keep sessions.queued, which prevents a count of the whole queue at each message.
    CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
        UPDATE sessions SET queued = queued + 1 WHERE id = new.session_id;
    END;
    CREATE TRIGGER message_moved AFTER UPDATE OF state ON messages
    WHEN (new.state = 'queued') != (old.state = 'queued') BEGIN
        UPDATE sessions SET queued = queued + (new.state = 'queued') - (old.state = 'queued')
        WHERE id = new.session_id;
    END;

    CREATE TABLE turns (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        message_id TEXT,
        conversation_id TEXT NOT NULL,
        brake_group TEXT,
        started_at REAL NOT NULL,
        notes TEXT NOT NULL,
        status TEXT NOT NULL,
        ended_at REAL,
        outcome TEXT
    );
    -- Prevents two turns at once in a session.
    CREATE UNIQUE INDEX turns_running ON turns (session_id) WHERE status = 'running';
    CREATE INDEX turns_by_session ON turns (session_id);
    CREATE INDEX turns_braked ON turns (brake_group, started_at) WHERE brake_group IS NOT NULL;

    CREATE TABLE notices (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        session_id TEXT,
        created_at REAL NOT NULL,
        once TEXT,
        read INTEGER NOT NULL DEFAULT 0,
        attempts INTEGER NOT NULL DEFAULT 0,
        deliver_at REAL,
        shown TEXT NOT NULL
    );
    CREATE INDEX notices_once ON notices (once, created_at) WHERE once IS NOT NULL;
    CREATE INDEX notices_unread ON notices (seq) WHERE NOT read;
    CREATE INDEX notices_undelivered ON notices (deliver_at) WHERE deliver_at IS NOT NULL;

    CREATE TABLE jobs (key TEXT PRIMARY KEY, plan BLOB NOT NULL, progress BLOB NOT NULL);
    """,
    """
    ALTER TABLE sessions ADD COLUMN paused_by TEXT;

    -- A turn's timeout and the brake count awake time, which was the wall clock until now.
    ALTER TABLE turns ADD COLUMN started_awake REAL NOT NULL DEFAULT 0;
    UPDATE turns SET started_awake = started_at WHERE status = 'running' OR started_at > strftime('%s') - 86400;
    DROP INDEX turns_braked;
    CREATE INDEX turns_braked ON turns (brake_group, started_awake) WHERE brake_group IS NOT NULL;
    CREATE TABLE clocks (
        only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
        epoch TEXT NOT NULL,
        offset REAL NOT NULL,
        skew REAL NOT NULL,
        saved_at REAL NOT NULL,
        jumped_at REAL NOT NULL
    );

    -- An owner may now have no session, and `unstored` has the names of the variables that are only in memory.
    ALTER TABLE environments RENAME TO earlier_environments;
    CREATE TABLE environments (
        owner TEXT PRIMARY KEY,
        session_id TEXT REFERENCES sessions ON DELETE CASCADE,
        variables TEXT NOT NULL,
        unstored TEXT NOT NULL
    );
    INSERT INTO environments SELECT owner, session_id, variables, '[]' FROM earlier_environments;
    DROP TABLE earlier_environments;
    CREATE INDEX environments_by_session ON environments (session_id);

    -- Where the ledger was last opened, and how often it has turned out to be a copy.
    CREATE TABLE folder (
        only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
        inode TEXT NOT NULL,
        path BLOB NOT NULL,
        copies INTEGER NOT NULL
    );
    CREATE TABLE copies_seen (component TEXT PRIMARY KEY, copies INTEGER NOT NULL);
    CREATE TABLE copied_sessions (session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE);
    """,
]


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(8).hex()}"


def dump(value: object) -> str:
    """JSON for a TEXT column."""
    return msgspec.json.encode(value).decode()


class Session(msgspec.Struct, frozen=True):
    id: str
    runner: str  # `pull`, or a name in `Core.runners`.
    options: Json  # The runner's own.
    cwd: str
    state: str  # open, paused or closed.
    created_by: str | None  # The session that made it, or None for the operator.
    created_at: float
    closed_at: float | None  # Set once a closed session's last monitor and turn have ended.
    max_turns_per_hour: int
    turn_timeout: float
    brake_group: str  # Sessions in one group share the brake.
    queued: int = 0
    closes_when_idle: bool = False
    paused_by: str | None = None  # The session that paused it, or None for the operator.


class Message(msgspec.Struct, frozen=True):
    seq: int
    id: str
    session_id: str
    origin: str
    run_at: float
    created_at: float
    state: str  # queued, running, done, failed or removed.
    conversation_id: str
    key: str | None
    source: str | None  # What queued it: the sending session, a monitor's id, a schedule.
    attempts: int  # Turns that failed before they did anything.
    failing_since: float | None
    retry_at: float | None
    error: str | None
    data: Json  # The source's own, such as what has been folded into the message.
    text: str


class Wait(msgspec.Struct, frozen=True):
    """One reason why a session will, or may, have another turn. An entry of `waitingOn`."""

    kind: str
    id: str | None
    why: str
    at: float | None = None
    bounded: bool = True  # It ends by itself. A persistent monitor, or a recurring schedule, does not.


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a turn ended.

    - `done`
    - `failed`: it may have done something, so it is not repeated.
    - `retry`: it failed before it did anything. The message stays queued, until `retry_at` if that is known.
    - `interrupted`: a reboot or the like cut it short. The message is delivered once more.
    """

    status: str = "done"
    reply: str = ""
    error: str | None = None
    retry_at: float | None = None
    denied: tuple[str, ...] = ()  # Permissions that the agent was refused.
    tool_results: tuple[str, ...] = ()  # The last few, as evidence for a goal's judge.
    details: Json = {}  # More fields for the `turn.ended` event.
