"""A goal as the ledger holds it."""

import msgspec

from monitord.awake import AwakeClock
from monitord.clock import iso
from monitord.goals.rules import Progress
from monitord.sessions.model import Json, dump
from monitord.storage.ledger import Ledger

MIGRATIONS = [
    """
    -- The key prevents a second goal in a session.
    CREATE TABLE goals (
        session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
        goal TEXT NOT NULL,
        shown TEXT NOT NULL
    );

    CREATE TABLE goal_endings (
        goal_id TEXT PRIMARY KEY,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        reason TEXT NOT NULL,
        last_reason TEXT
    );
    CREATE INDEX goal_endings_by_session ON goal_endings (session_id);

    CREATE TABLE verdicts (
        seq INTEGER PRIMARY KEY,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        goal_id TEXT NOT NULL,
        turn_id TEXT,
        poll INTEGER NOT NULL,
        shown TEXT NOT NULL
    );
    CREATE INDEX verdicts_by_session ON verdicts (session_id);
    -- Prevents a second verdict on a turn.
    CREATE UNIQUE INDEX verdicts_by_turn ON verdicts (turn_id) WHERE turn_id IS NOT NULL;
    -- Prevents a week of polls from filling the ledger: each replaces the last.
    CREATE UNIQUE INDEX verdicts_polled ON verdicts (goal_id) WHERE poll;
    """
]
VIEW = "SELECT shown FROM goals WHERE session_id = ?"


class Goal(msgspec.Struct, kw_only=True):
    id: str  # Tells it from the goals that the session had before.
    session_id: str
    condition: str
    check: str | None
    evaluator: str | None  # A Python callable, by the name that `open_host` was given.
    cwd: str
    created_at: float
    progress: Progress
    evidence: Json | None = None  # What the evaluation in flight was given. A check is given none.
    judged: str | None = None  # The digest of the evidence behind the last verdict.
    error: str | None = None  # Why the last evaluation gave no verdict.
    turn_error: str | None = None  # What went wrong in the goal's last turn.
    no_sandbox: bool = False

    @classmethod
    def find(cls, ledger: Ledger, session_id: str) -> Goal | None:
        stored = ledger.value("SELECT goal FROM goals WHERE session_id = ?", session_id)
        return msgspec.json.decode(stored, type=cls) if stored else None

    def save(self, ledger: Ledger, awake: AwakeClock) -> None:
        ledger.execute(
            "REPLACE INTO goals VALUES (?, ?, ?)", self.session_id, dump(self), dump(self.shown(awake))
        )

    @property
    def kind(self) -> str:
        return "check" if self.check else "evaluator" if self.evaluator else "judge"

    @property
    def last_reason(self) -> str | None:
        return self.progress.last.reason if self.progress.last else None

    def expiry(self, awake: AwakeClock) -> float:
        """By the wall clock."""
        return (
            awake.to_wall(self.progress.expires_at)
            if self.progress.expires_awake
            else self.progress.expires_at
        )

    def shown(self, awake: AwakeClock) -> Json:
        progress = self.progress
        return {
            "id": self.id,
            "sessionId": self.session_id,
            "condition": self.condition,
            "check": self.check,
            "evaluator": self.evaluator,
            "noSandbox": self.no_sandbox,
            "maxTurns": progress.max_turns,
            "turnsEvaluated": progress.turns_evaluated,
            "expiresAt": iso(self.expiry(awake)),
            "lastVerdict": progress.last and progress.last.verdict,
            "lastReason": self.last_reason,
            "error": self.error,
            "createdAt": iso(self.created_at),
        }
