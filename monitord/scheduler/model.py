"""What a schedule is, and the scheduler's tables."""

from typing import Literal

import msgspec

from monitord.scheduler.timing import Every, Once, Slots, Timing
from monitord.sessions.caller import A_JOB
from monitord.sessions.store import RunnerParams, Setup

MIGRATIONS = [
    """
    CREATE TABLE schedules (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        name TEXT NOT NULL UNIQUE,
        owner TEXT,
        kind TEXT NOT NULL,
        session_id TEXT,
        due_at REAL,
        held_by TEXT,
        progress TEXT NOT NULL,
        spec TEXT NOT NULL
    );
    -- Prevents any look at the schedules that are not due, however many they are.
    CREATE INDEX schedules_due ON schedules (due_at) WHERE due_at IS NOT NULL;
    -- These three prevent a scan of all schedules when a session changes or closes.
    CREATE INDEX schedules_by_session ON schedules (session_id, due_at) WHERE session_id IS NOT NULL;
    CREATE INDEX schedules_by_owner ON schedules (owner) WHERE owner IS NOT NULL;
    CREATE INDEX schedules_held ON schedules (held_by) WHERE held_by IS NOT NULL;

    CREATE TABLE schedule_runs (
        schedule_id INTEGER NOT NULL REFERENCES schedules ON DELETE CASCADE,
        number INTEGER NOT NULL,
        shown TEXT NOT NULL,
        PRIMARY KEY (schedule_id, number)
    ) WITHOUT ROWID;

    -- Prevents a repeated `schedule run --key` from firing again. `number` is null while its slot waits.
    CREATE TABLE schedule_keys (
        schedule_id INTEGER NOT NULL REFERENCES schedules ON DELETE CASCADE,
        key TEXT NOT NULL,
        number INTEGER,
        PRIMARY KEY (schedule_id, key)
    ) WITHOUT ROWID;
    CREATE INDEX schedule_keys_by_run ON schedule_keys (schedule_id, number);
    """
]

# The reasons for a pause that only a person may end.
OPERATORS_PAUSES = ("operator", "copied")

# The scheduler's own kinds of target. Any other is looked up in `Core.targets`.
SESSION, NEW_SESSION = "session", "newSession"


class When(msgspec.Struct, frozen=True, omit_defaults=True):
    """A cron expression with its zone, an interval counted from `at`, or `at` alone."""

    meaning: str
    cron: str | None = None
    timezone: str = "UTC"
    every: float | None = None
    at: float = 0

    @property
    def once(self) -> bool:
        return not self.cron and not self.every

    @property
    def timing(self) -> Timing:
        if not self.cron:
            return Every(self.at, self.every) if self.every else Once(self.at)
        from monitord.scheduler.cron import parse_cron  # An idle daemon does without cronsim and zoneinfo.

        return parse_cron(self.cron, self.timezone)


class Aim(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a firing starts."""

    kind: str
    ref: str = ""  # A session's id, or what a registered target resolved, such as `release@3`.
    setup: Setup | None = None
    options: RunnerParams | None = None  # What `setup` was made from, so that an update can change one.


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was asked for, and by whom. Only a command changes it."""

    when: When
    aim: Aim
    created_at: float
    owner: str | None = None  # The session that granted it; None for the operator.
    owner_since: float | None = None  # When that session was made.
    message: str | None = None
    cwd: str | None = None
    condition: str | None = None
    missed: Literal["once", "skip"] = "once"
    overlap: Literal["fold", "skip"] = "fold"
    env: dict[str, str] = {}  # The harmless variables of an operator; nothing of a turn's.
    setting: str | None = None  # For a module's standing schedule: where a person changes it.
    no_sandbox: bool = False
    by_job: bool = False  # A job with no session, such as `notify`, made or changed it.

    @property
    def maker(self) -> str | None:
        """Whose brake its firings share. None for the operator."""
        return self.owner or (A_JOB if self.by_job else None)


class Work(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the latest firing started."""

    kind: str
    started_at: float  # Awake time.
    session_id: str | None = None
    message_id: str | None = None
    id: str | None = None  # A registered target's own name for it.
    outdated: bool = False  # Its session has a runner that the schedule no longer names.


class Progress(msgspec.Struct, omit_defaults=True):
    next_at: float | None = None  # The first slot not yet taken. It stands still during a pause.
    paused: str | None = None  # Why, in a word.
    paused_because: str | None = None  # Why, in a sentence.
    revoked: bool = False
    waiting: Slots | None = None  # Taken, but held by the last firing or by `--if`.
    held_by: str | None = None  # The session or work whose end they wait for.
    checking: str | None = None  # The job that runs `--if` for them.
    breaks: int = 0  # How often in a row `--if` gave no verdict.
    retry_at: float | None = None  # In awake time: when the waiting slots are looked at again.
    hold: str | None = None  # Why they wait until then, unless it is a broken `--if`.
    work: Work | None = None
    runs: int = 0


class Schedule(msgspec.Struct):
    id: int
    name: str
    spec: Spec
    progress: Progress

    @property
    def state(self) -> str:
        if self.progress.paused:
            return "paused"
        return "done" if self.progress.next_at is None and not self.progress.waiting else "active"

    @property
    def next_at(self) -> float | None:
        return None if self.progress.paused else self.progress.next_at

    @property
    def held_by(self) -> str | None:
        """What its waiting slots wait for."""
        progress = self.progress
        return (
            progress.held_by or progress.hold or ("--if" if progress.checking or progress.retry_at else None)
        )

    @property
    def session_id(self) -> str | None:
        """The session that it continues, if that is what it does."""
        return self.spec.aim.ref if self.spec.aim.kind == SESSION else None
