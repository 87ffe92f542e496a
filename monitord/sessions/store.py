"""Sessions: making them, finding the one that a caller means, and closing them."""

import sqlite3
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import orjson

from monitord.clock import HOUR, parse_duration
from monitord.environment import without_growth
from monitord.errors import Invalid, NotFound, Refused
from monitord.sessions.attendants import Attendants
from monitord.sessions.caller import A_JOB, Caller
from monitord.sessions.confinement import inherited_options
from monitord.sessions.job import UNSWEPT
from monitord.sessions.model import STAND_IN, Json, Session, dump, new_id
from monitord.sessions.operations import Params, check_command, check_name

if TYPE_CHECKING:
    from monitord.sessions.core import Core

AGENTS = ("claude", "codex", "opencode")
DEFAULT_BRAKE = 60
SPENT_KEPT = 1000
_WITH_MAKER = "(maker)"  # The `paused_by` of a session whose maker was under the operator's pause.


class RunnerParams(Params, frozen=True):
    """The options of `sessions new` that say how turns are run."""

    agent: str | None = None
    exec: str | None = None
    runner: str | None = None  # A Python callable, by the name that `open_host` was given.
    cwd: str | None = None
    model: str | None = None
    agent_arg: tuple[str, ...] = ()
    max_turns_per_hour: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    turn_timeout: str | None = None
    no_sandbox: bool = False  # `exec` runs outside the sandbox of the agent that asks for it.


class Setup(msgspec.Struct, frozen=True):
    """Checked `RunnerParams`: all that is needed to make a session. It can be stored."""

    runner: str
    options: Json
    cwd: str
    max_turns_per_hour: int = DEFAULT_BRAKE
    turn_timeout: float = HOUR
    default_brake: bool = False  # Nobody asked for that number, so a session that makes it passes on its own.


def shared_limit(setup: Setup, maker: Session | None) -> int:
    """The turns an hour for a session that is made by `maker`, or with None by a job. 0 means no limit."""
    most = maker.max_turns_per_hour if maker else DEFAULT_BRAKE
    # A pull session has no brake only because whoever pulls sets its pace. That does not pace what it makes.
    if maker and not most and maker.runner == "pull" and setup.runner != "pull":
        most = DEFAULT_BRAKE
    if setup.default_brake:
        return most
    return min(filter(None, (setup.max_turns_per_hour, most)), default=0)


def _session(row: sqlite3.Row) -> Session:
    values: list[Any] = [*row[:2], orjson.loads(row["options"]), *row[3:]]
    return Session(*values)


class Sessions:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.attendants = Attendants(core)

    def setup(self, params: RunnerParams, caller: Caller) -> Setup:
        if sum(value is not None for value in (params.agent, params.exec, params.runner)) > 1:
            raise Invalid("A session has one runner.", "Give --agent or --exec, not both.")
        if params.agent is not None and params.agent not in AGENTS:
            raise Invalid(
                f"--agent {params.agent[:40]!r} is not known.",
                "Give claude, codex or opencode, or use --exec.",
            )
        if (params.model or params.agent_arg) and not params.agent:
            raise Invalid("--model and --agent-arg go with --agent.")
        runner, options = params.agent or params.runner or "pull", dict[str, Any]()
        if params.exec is not None:
            runner, options = "exec", {"exec": check_command(params.exec, "--exec")}
            if params.no_sandbox:
                options["noSandbox"] = True
        elif params.agent:
            options = {"model": params.model, "agentArgs": list(params.agent_arg)}
        if params.runner in ("exec", *AGENTS) or (runner != "pull" and runner not in self._core.runners):
            raise Invalid(f"This daemon has no runner {runner[:40]!r}.", "Pass it to open_host(runners=...).")
        timeout = (
            HOUR if params.turn_timeout is None else parse_duration(params.turn_timeout, "--turn-timeout")
        )
        if not timeout:
            raise Invalid("--turn-timeout must be more than zero.")
        brake = params.max_turns_per_hour
        if brake is None:  # Whoever pulls sets the pace.
            brake = 0 if runner == "pull" else DEFAULT_BRAKE
        cwd = caller.directory(params.cwd, "/")
        setup = Setup(runner, options, cwd, brake, timeout, default_brake=params.max_turns_per_hour is None)
        return setup if runner == "pull" else self._core.runners[runner].check(setup, caller)

    def create(
        self,
        setup: Setup,
        *,
        id: str | None = None,
        created_by: str | None = None,
        env: Mapping[str, str] | None = None,
        brake_group: str | None = None,
        replaces: Session | None = None,
    ) -> Session:
        """Make a session. `created_by` is an `actor`, and `replaces` a closed session of the same conversation.

        The new session shares the brake of either, whatever `setup` and `brake_group` say. If the operator has
        paused its maker, it is paused until that is resumed.
        """
        core, id = self._core, new_id("ses") if id is None else id
        if check_name(id, "session") == "self":
            raise Invalid("'self' cannot be the name of a session.", "It always means the caller's own.")
        if taken := core.ledger.value("SELECT id FROM sessions WHERE id = ? COLLATE NOCASE", id):
            raise Refused(
                f"Session {taken} already exists.", "Choose another id, or close and prune that session."
            )
        limit, brake_group = setup.max_turns_per_hour, brake_group or f"session {id}"
        maker = self.find(created_by) if created_by else None
        held = maker is not None and self.paused_by_operator(maker)
        if replaces:
            limit, brake_group = replaces.max_turns_per_hour, replaces.brake_group
        elif created_by:
            limit = shared_limit(setup, maker)
            brake_group = maker.brake_group if maker else f"session {created_by}"
        session = Session(
            id=id,
            runner=setup.runner,
            options={**setup.options, **inherited_options(core, created_by)},
            cwd=setup.cwd,
            state="paused" if held else "open",
            created_by=created_by,
            created_at=core.clock.now(),
            closed_at=None,
            max_turns_per_hour=limit,
            turn_timeout=setup.turn_timeout,
            brake_group=brake_group,
            paused_by=_WITH_MAKER if held else None,
        )
        with core.ledger.transaction():
            values = msgspec.structs.astuple(session)
            core.ledger.execute(
                "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(*values[:2], dump(session.options), *values[3:]),
            )
            core.environments.remember(id, id, env)
            core.logs.emit(id, "session.created", sessionId=id, runner=setup.runner, cwd=setup.cwd)
            core.views.touch_all(id)
        return session

    def update(self, session_id: str, **columns: Any) -> None:
        """Change `options`, `cwd` or `state`."""
        if "options" in columns:
            columns["options"] = dump(columns["options"])
        settings = ", ".join(f"{column} = ?" for column in columns)
        with self._core.ledger.transaction():
            self._core.ledger.execute(
                f"UPDATE sessions SET {settings} WHERE id = ?", *columns.values(), session_id
            )
            self._core.changed(session_id)

    def find(self, session_id: str) -> Session | None:
        row = self._core.ledger.one("SELECT * FROM sessions WHERE id = ?", session_id)
        return _session(row) if row else None

    def get(self, session_id: str) -> Session:
        if session := self.find(session_id):
            return session
        raise NotFound(
            f"There is no session {session_id[:140]!r}.",
            "See `monitord sessions list`, or make one with `monitord sessions new`.",
        )

    def all(self) -> list[Session]:
        return [_session(row) for row in self._core.ledger.all("SELECT * FROM sessions ORDER BY rowid")]

    def check_open(self, session: Session) -> Session:
        if session.state == "closed":
            raise Refused(f"Session {session.id} is closed.", "Make another with `monitord sessions new`.")
        return session

    def claimed_id(self, caller: Caller) -> str | None:
        """The session of the caller's job. Only a caller that descends from no job is taken at its word."""
        descent = caller.descent
        if descent and not descent.session_hidden:
            return descent.session_id
        if descent:
            for job in self._core.jobs.known.values():
                if job.plan.name == descent.job and job.plan.session_id:
                    return job.plan.session_id
        return caller.get("MONITORD_SESSION_ID")

    def of_caller(self, caller: Caller, *, refresh: bool = True) -> Session | None:
        """The caller's own session. None means the operator, or a job that has no session.

        With `refresh`, the session takes the caller's environment.
        """
        core, descent, claimed = self._core, caller.descent, self.claimed_id(caller)
        session = None
        if not (descent and claimed):
            session = next(filter(None, (part.identify(caller) for part in core.parts)), None)
        if not session and claimed and claimed.isascii():
            session = self.find(claimed)
        # Any job but a turn, such as a monitor or a check, has its own caller's environment.
        borrowed = descent and not descent.job.startswith(UNSWEPT)
        if refresh and caller.lends_env and session and session.state != "closed" and not borrowed:
            env = caller.env
            if env and (descent or caller.get("MONITORD_MESSAGE_ID")):
                env = without_growth(env, core.environments.held.get(session.id, {}))
            core.environments.update(session.id, session.id, env)
        return session

    def actor(self, caller: Caller) -> str | None:
        """Who is calling: a session's id, `A_JOB`, or None for the operator."""
        if own := self.of_caller(caller, refresh=False):
            return own.id
        return A_JOB if caller.descent else None

    def is_automatic(self, caller: Caller) -> bool:
        """Whether the caller is a session, or descends from any job. Only the operator is not."""
        return bool(caller.descent or self.actor(caller))

    def named(self, name: str, caller: Caller, *, remote: bool = False) -> Session:
        """The session that `S` means. With `remote`, it may be `HOST/S`."""
        if name == "self":
            if session := self.of_caller(caller):
                return session
            if given := self.claimed_id(caller):
                why = f"MONITORD_SESSION_ID names {given[:140]!r}, which does not exist"
            elif caller.descent:
                why = "monitord runs this command for no session, whatever MONITORD_SESSION_ID says"
            else:
                why = "MONITORD_SESSION_ID is not set, and no agent is calling"
            raise NotFound(
                f"Cannot tell which session `self` is: {why}.",
                "Run this from an agent or a turn, or name a session from `monitord sessions list`."
                " opencode first needs `monitord install opencode`.",
            )
        if remote and "/" in name:
            if session := next(filter(None, (part.resolve(name) for part in self._core.parts)), None):
                return session
            raise Refused(
                f"{name[:140]!r} names a session on another host, and this host is in no fleet.",
                "Install monitord[fleet], then run `monitord fleet join`.",
            )
        return self.get(name)

    def controlled(self, name: str, caller: Caller, *, remote: bool = False) -> Session:
        """Like `named`, but a session may name only itself and the sessions that it made.

        No session can make one on another host, so any of those may be named.
        """
        session = self.named(name, caller, remote=remote)
        own = None if name == "self" or session.runner == STAND_IN else self.of_caller(caller)
        if own and own.id not in (session.id, session.created_by):
            raise Refused(
                f"Session {own.id} may not do this to session {session.id}, which it did not make.",
                f"Use `self`, or ask with `monitord sessions send {session.id} MESSAGE`.",
            )
        return session

    def made_by(self, session: Session, caller: Caller, verb: str) -> Session:
        """Refuse an automatic caller anything but its own session and those that it made."""
        actor = self.actor(caller)
        if actor and actor not in (session.id, session.created_by):
            who = "A command that monitord runs" if actor == A_JOB else f"Session {actor}"
            raise Refused(
                f"{who} may not {verb} session {session.id}, which it did not make.", "Ask a person."
            )
        return session

    def paused_by_operator(self, session: Session) -> bool:
        return session.state == "paused" and session.paused_by in (None, _WITH_MAKER)

    def pause(self, session: Session, actor: str | None) -> None:
        """An automatic caller cannot make the operator's pause its own."""
        if not (actor and self.paused_by_operator(session)):
            self.update(session.id, state="paused", paused_by=actor)

    def resume(self, session: Session) -> None:
        """Also resume the sessions that are paused only because this one was when it made them."""
        ledger, due = self._core.ledger, [session.id]
        with ledger.transaction():
            while due:
                self.update(session_id := due.pop(), state="open", paused_by=None)
                made = "SELECT id FROM sessions WHERE created_by = ? AND state = 'paused' AND paused_by = ?"
                due += [row[0] for row in ledger.all(made, session_id, _WITH_MAKER)]

    def close(self, session: Session, *, kill: bool = False) -> None:
        """End the session's monitors, goal and queue. Without `kill`, a turn that is under way goes on to its end."""
        core = self._core
        if session.state != "closed":
            with core.ledger.transaction():
                for part in core.parts:
                    part.closing(session)
                core.queue.clear(session.id)
                self.update(session.id, state="closed")
        if kill and (turn := core.turns.running(session.id)):
            core.turns.interrupt(session.id)
            core.queue.takers.release(session.id, turn.id, maybe_used=True)

    def close_when_idle(self, session_id: str) -> None:
        """Have the session close by itself once no turn runs and nothing is pending."""
        self.update(session_id, closes_when_idle=True)

    def settle(self, session_id: str) -> None:
        """Close a session that is done, and write `session.closed` once it will be the log's last event."""
        core = self._core
        self.attendants.check(session_id)  # A turn that has just become due must not wait for the next look.
        state = core.ledger.value(
            "SELECT state FROM sessions WHERE id = ? AND closed_at IS NULL"
            " AND (state = 'closed' OR (closes_when_idle AND NOT queued))",
            session_id,
        )
        if not state or core.turns.running(session_id):
            return
        if state != "closed":
            if not any(wait for part in core.parts for wait in part.waiting_on(session_id)):
                self.close(self.get(session_id))
        elif not any(part.busy(session_id) for part in core.parts):
            with core.ledger.transaction():
                self.update(session_id, closed_at=core.clock.now())
                core.environments.forget_session(session_id)
                self.attendants.remove(session_id)
                core.logs.emit(session_id, "session.closed", sessionId=session_id)
            self._prune_earlier(self.get(session_id).brake_group)

    def _prune_earlier(self, brake_group: str) -> None:
        """A schedule that makes a session for each firing would fill the disk with them, given years."""
        for (session_id,) in self._core.ledger.all(
            "SELECT id FROM sessions WHERE brake_group = ? AND closes_when_idle AND closed_at IS NOT NULL"
            " ORDER BY closed_at DESC LIMIT 10 OFFSET ?",
            brake_group,
            SPENT_KEPT,
        ):
            self.delete(session_id)

    def delete(self, session_id: str) -> None:
        """Remove a closed session for good."""
        self._core.logs.delete(session_id)  # First, so that this works on a full disk.
        self.forget(session_id)

    def forget(self, session_id: str) -> None:
        """Remove a closed session from the ledger. Parts' rows go with it, through `ON DELETE CASCADE`."""
        core = self._core
        with core.ledger.transaction(sync=False):
            core.ledger.execute("DELETE FROM sessions WHERE id = ?", session_id)
            core.ledger.execute(
                "UPDATE notices SET once = NULL WHERE once IN (?, ?)",
                *(f"trimmed {session_id}", f"brake session {session_id}"),
            )
            core.views.touch_all(session_id)
