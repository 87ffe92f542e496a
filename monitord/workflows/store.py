"""Published versions and runs in the ledger."""

import re
from typing import Literal, NamedTuple

import msgspec

from monitord.clock import iso, iso_or_none
from monitord.errors import Invalid, NotFound
from monitord.sessions.core import Core
from monitord.sessions.model import Json, dump
from monitord.workflows.definition import Definition

_MIGRATIONS = [
    """
    CREATE TABLE workflows (
        name TEXT NOT NULL,
        version INTEGER NOT NULL,
        published_at REAL NOT NULL,
        file TEXT NOT NULL,
        definition TEXT NOT NULL,
        PRIMARY KEY (name, version)
    );
    CREATE TRIGGER workflows_immutable BEFORE UPDATE ON workflows BEGIN
        SELECT raise(ABORT, 'a published version cannot change');
    END;

    CREATE TABLE workflow_runs (
        seq INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        workflow TEXT NOT NULL,
        key TEXT,
        session_id TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
        state TEXT NOT NULL,
        run TEXT NOT NULL
    );
    -- Prevents a repeated key from starting a second run.
    CREATE UNIQUE INDEX workflow_runs_by_key ON workflow_runs (workflow, key) WHERE key IS NOT NULL;
    CREATE INDEX workflow_runs_by_session ON workflow_runs (session_id, state);
    CREATE INDEX workflow_runs_by_name ON workflow_runs (workflow);
    """
]

State = Literal["running", "done", "failed", "cancelled"]


class Version(NamedTuple):
    number: int
    published_at: float
    file: str
    definition: Definition

    @property
    def ref(self) -> str:
        return f"{self.definition.name}@{self.number}"


class StepRun(msgspec.Struct, omit_defaults=True):
    title: str
    kind: str
    started_at: float
    handle: str  # The message, job or goal that carries it out.
    launched: bool = False  # A `run` step's command has been started, so it must never be started again.
    state: State = "running"
    ended_at: float | None = None
    exit_code: int | None = None
    output: str | None = None


class Run(msgspec.Struct, omit_defaults=True):
    id: str
    workflow: str
    version: int
    step_count: int
    session_id: str
    owns_session: bool
    cwd: str
    started_at: float
    steps: list[StepRun]  # Those begun so far.
    message: str | None = None
    schedule: str | None = None
    state: State = "running"
    ended_at: float | None = None
    error: str | None = None
    no_sandbox: bool = False
    braked: bool = False  # No person started it, and the brake has yet to let it begin.
    held: str | None = None  # Why it cannot go on for now.

    @property
    def ref(self) -> str:
        return f"{self.workflow}@{self.version}"

    @property
    def current(self) -> StepRun | None:
        return self.steps[-1] if self.steps and self.steps[-1].state == "running" else None

    def shown(self) -> Json:
        return {
            "id": self.id,
            "workflow": self.workflow,
            "version": self.version,
            "sessionId": self.session_id,
            "state": self.state,
            "step": len(self.steps),
            "stepCount": self.step_count,
            "error": self.error,
            "schedule": self.schedule,
            "noSandbox": self.no_sandbox,
            "heldBecause": self.held if self.state == "running" else None,
            "startedAt": iso(self.started_at),
            "endedAt": iso_or_none(self.ended_at),
            "steps": [
                {
                    "title": step.title,
                    "kind": step.kind,
                    "state": step.state,
                    "startedAt": iso(step.started_at),
                    "endedAt": iso_or_none(step.ended_at),
                    "messageId": step.handle if step.kind == "prompt" else None,
                    "exitCode": step.exit_code,
                    "output": step.output,
                }
                for step in self.steps
            ],
        }


class Store:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ledger = core.ledger
        core.ledger.migrate("workflows", _MIGRATIONS)

    def names(self) -> list[str]:
        return [row[0] for row in self._ledger.all("SELECT DISTINCT name FROM workflows ORDER BY name")]

    def latest(self, name: str) -> int:
        return int(self._ledger.value("SELECT max(version) FROM workflows WHERE name = ?", name) or 0)

    def get(self, ref: str) -> Version:
        """`NAME@VERSION`, or with `NAME` alone the latest."""
        if not (found := re.fullmatch(r"([^@]+)(?:@v?([0-9]{1,9})|@latest)?", ref)):
            raise Invalid(f"{ref[:140]!r} is not NAME or NAME@VERSION.", "For example: release@2")
        if not (latest := self.latest(found[1])):
            raise NotFound(
                f"There is no workflow {found[1][:140]!r}.",
                "See `monitord workflow list`, or make one with `monitord workflow publish FILE`.",
            )
        number = int(found[2] or latest)
        row = self._ledger.one("SELECT * FROM workflows WHERE name = ? AND version = ?", found[1], number)
        if not row:
            raise NotFound(f"Workflow {found[1]} has no version {number}.", f"The latest is {latest}.")
        definition = msgspec.json.decode(row["definition"], type=Definition)
        return Version(number, row["published_at"], row["file"], definition)

    def publish(self, definition: Definition, file: str) -> tuple[Version, bool]:
        """The version that says this, and whether it is new."""
        name = definition.name
        if (latest := self.latest(name)) and (version := self.get(name)).definition == definition:
            return version, False
        with self._ledger.transaction():
            values = name, latest + 1, self._core.clock.now(), file, dump(definition)
            self._ledger.execute("INSERT INTO workflows VALUES (?, ?, ?, ?, ?)", *values)
        return self.get(name), True

    def runs(self, clause: str, *params: object) -> list[Run]:
        rows = self._ledger.all(f"SELECT run FROM workflow_runs WHERE {clause}", *params)
        return [msgspec.json.decode(row[0], type=Run) for row in rows]

    def find_run(self, run_id: str) -> Run | None:
        return next(iter(self.runs("id = ?", run_id)), None)

    def get_run(self, run_id: str) -> Run:
        if run := self.find_run(run_id):
            return run
        raise NotFound(f"There is no workflow run {run_id[:60]!r}.", "See `monitord workflow runs`.")

    def running_in(self, session_id: str, limit: int) -> list[Run]:
        """Oldest first. Only that one goes on; the others wait for it."""
        return self.runs("session_id = ? AND state = 'running' ORDER BY seq LIMIT ?", session_id, limit)

    def insert(self, run: Run, key: str | None) -> None:
        values = run.id, run.workflow, key, run.session_id, run.state, dump(run)
        self._ledger.execute("INSERT INTO workflow_runs VALUES (NULL, ?, ?, ?, ?, ?, ?)", *values)
        self._core.changed(run.session_id)

    def save(self, run: Run) -> None:
        self._ledger.execute(
            "UPDATE workflow_runs SET state = ?, run = ? WHERE id = ?", run.state, dump(run), run.id
        )
        self._core.changed(run.session_id)
