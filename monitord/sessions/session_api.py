"""The socket methods for sessions, notices and traces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import anyio
import msgspec

from monitord.clock import parse_duration
from monitord.errors import Invalid, Refused, TimedOut
from monitord.sessions import outlook
from monitord.sessions.caller import A_JOB, Caller, Reply
from monitord.sessions.confinement import Confinement
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Session, dump
from monitord.sessions.operations import ForSession, Params, check_text, operation
from monitord.sessions.queue import MAX_MESSAGE
from monitord.sessions.store import RunnerParams


@contextmanager
def wait_at_most(core: Core, timeout: str | None, what: str) -> Iterator[None]:
    """The `--timeout` of a command that waits. `what` completes "Timed out waiting for …"."""
    with core.timer.move_on_after(None if timeout is None else parse_duration(timeout, "--timeout")):
        yield
        return
    raise TimedOut(f"Timed out after {timeout} waiting for {what}.")


class New(RunnerParams, frozen=True):
    id: str | None = None
    attended: bool = False  # Close it, and end its turn, once the calling process has gone.


class Close(ForSession, frozen=True):
    kill: bool = False


class Await(ForSession, frozen=True):
    timeout: str | None = None


class ListNotices(Params, frozen=True):
    session: str | None = None
    after: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # A notice's `seq`.
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 1000
    wait: bool = False  # Until there is at least one.
    peek: bool = False  # Leave them unread.


class MarkRead(Params, frozen=True):
    seqs: list[Annotated[int, msgspec.Meta(ge=0, le=2**62)]]


class Trace(Params, frozen=True):
    kind: str
    payload: Any = None
    session: str | None = None


class SessionApi:
    def __init__(self, core: Core) -> None:
        self.core = core

    def _shown(self, session_id: str) -> Json:
        return outlook.shown(self.core, self.core.sessions.get(session_id))

    @operation("sessions.new")
    def new(self, params: New, caller: Caller) -> Json:
        sessions = self.core.sessions
        setup, maker = sessions.setup(params, caller), sessions.of_caller(caller)
        made_by = maker.id if maker else A_JOB if caller.descent or caller.untraced else None
        with self.core.ledger.transaction():
            session = sessions.create(setup, id=params.id, created_by=made_by, env=caller.env)
            if params.attended:
                sessions.attendants.add(session.id, caller)
            warnings = self._inherited(session, params)
        return {**self._shown(session.id), "warnings": warnings}

    def _inherited(self, session: Session, params: New) -> list[str]:
        """What a new session has from its maker that its caller may not expect."""
        found = []
        if params.max_turns_per_hour not in (None, session.max_turns_per_hour):
            found.append(
                f"Session {session.id} shares its maker's brake of {session.max_turns_per_hour} turns an hour."
                " Only the operator can give more."
            )
        if session.state == "paused":
            found.append(f"Session {session.id} is paused until the operator resumes {session.created_by}.")
        if session.runner == "exec":
            found += Confinement(
                self.core, session, session.options["exec"], no_sandbox=params.no_sandbox
            ).check()
        return found

    @operation("sessions.list")
    async def list_sessions(self, params: Params, caller: Caller) -> list[Json]:
        found = []
        for count, session in enumerate(self.core.sessions.all(), 1):
            found.append(outlook.shown(self.core, session))
            if count % 50 == 0:
                await anyio.sleep(0)
        return found

    @operation("sessions.show")
    def show(self, params: ForSession, caller: Caller) -> Json:
        session = self.core.sessions.named(params.session, caller)
        shown = outlook.shown(self.core, session)
        return {
            **shown,
            "warnings": outlook.warnings(self.core, session, caller) if shown["waitingOn"] else [],
        }

    @operation("sessions.pause")
    def pause(self, params: ForSession, caller: Caller) -> Json:
        sessions = self.core.sessions
        session = sessions.check_open(sessions.controlled(params.session, caller))
        sessions.pause(session, sessions.actor(caller))
        return self._shown(session.id)

    def _check_not_held(self, session: Session, verb: str) -> None:
        if self.core.sessions.paused_by_operator(session):
            raise Refused(
                f"The operator has paused session {session.id}, so no session or job may {verb} it.",
                f"Ask a person to run `monitord sessions {verb} {session.id}` in a shell of their own.",
            )

    @operation("sessions.resume")
    def resume(self, params: ForSession, caller: Caller) -> Json:
        core = self.core
        session = core.sessions.check_open(core.sessions.controlled(params.session, caller))
        automatic = core.sessions.is_automatic(caller)
        with core.ledger.transaction():
            if automatic:
                self._check_not_held(session, "resume")
            else:
                core.holds.release(session.id, caller.env)
            core.sessions.resume(session)
        return self._shown(session.id)

    @operation("sessions.close", waits=True)
    async def close(self, params: Close, caller: Caller) -> Json:
        core = self.core
        session = core.sessions.made_by(core.sessions.named(params.session, caller), caller, "close")
        if core.sessions.actor(caller) == session.id:  # An agent's next call would give it a new session.
            self._check_not_held(session, "close")
        core.sessions.close(session, kill=params.kill)
        while any(part.busy(session.id) for part in core.parts) or (
            params.kill and self._runs_a_message(session.id)
        ):
            await core.next_change(session.id)
        core.sessions.settle(session.id)
        return self._shown(session.id)

    def _runs_a_message(self, session_id: str) -> bool:
        turn = self.core.turns.running(session_id)
        return bool(turn and turn.message_id)

    @operation("sessions.wait", waits=True)
    async def wait(self, params: Await, caller: Caller) -> Json:
        """Return once no turn runs and nothing is pending."""
        core = self.core
        session = core.sessions.named(params.session, caller)
        with wait_at_most(core, params.timeout, f"session {session.id} to have nothing left to do"):
            while session.queued or core.turns.running(session.id) or outlook.waiting_on(core, session):
                await core.next_change(session.id)
                session = core.sessions.get(session.id)
        return self._shown(session.id)

    @operation("notices", waits=True)
    async def notices(self, params: ListNotices, caller: Caller) -> Reply:
        notices = self.core.notices
        session_id = params.session and self.core.sessions.named(params.session, caller).id
        while not (found := notices.listed(params.after, session_id, params.limit)) and params.wait:
            await notices.added()
        reads = not params.peek and not self.core.sessions.is_automatic(caller)
        return Reply(found, lambda sent: notices.mark_read(found) if sent and reads else None)

    @operation("notices.read")
    def mark_read(self, params: MarkRead, caller: Caller) -> None:
        """A notice is for a person, so one that a session or a job has read stays unread."""
        if not self.core.sessions.is_automatic(caller):
            self.core.notices.mark_read([{"seq": seq, "read": False} for seq in params.seqs])

    @operation("notices.unread")
    def unread(self, params: Params, caller: Caller) -> int:
        return self.core.notices.unread()

    @operation("trace")
    def trace(self, params: Trace, caller: Caller) -> Json:
        sessions = self.core.sessions
        check_text(params.kind, "KIND", 256)
        try:
            check_text(text := dump([[params.payload]]), "--payload", MAX_MESSAGE)
            self.core.ledger.disk.check_room(len(text))
            session = (
                sessions.of_caller(caller)
                if params.session is None
                else sessions.named(params.session, caller)
            )
            session_id = sessions.check_open(session).id if session else None
            self.core.logs.emit(session_id, "trace", kind=params.kind, payload=params.payload)
        except TypeError, RecursionError:
            raise Invalid("--payload is nested too deeply.") from None
        return {"sessionId": session_id, "kind": params.kind, "payload": params.payload}
