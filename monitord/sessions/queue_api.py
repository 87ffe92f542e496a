"""The socket methods that put messages in a queue, list them and take them out."""

from typing import Annotated

import anyio
import msgspec
import orjson

from monitord.clock import parse_duration
from monitord.errors import Invalid, NotFound, Refused
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Message, Outcome, Session
from monitord.sessions.operations import ForSession, check_text, operation
from monitord.sessions.queue import LISTED, MAX_MESSAGE
from monitord.sessions.session_api import Await, wait_at_most
from monitord.storage.ledger import read_only

_LONG_QUEUE = 500


class Queued(ForSession, frozen=True):
    message: str
    key: str | None = None

    def check(self) -> None:
        check_text(self.message, "MESSAGE", MAX_MESSAGE)
        if self.key is not None:
            check_text(self.key, "--key", 512)


class Send(Queued, frozen=True):
    sender: str | None = msgspec.field(name="from", default=None)
    conversation: str | None = None


class Wake(Queued, frozen=True):
    delay: str | None = None
    run_at: str | None = None


class ListQueue(ForSession, frozen=True):
    limit: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None


class ForMessage(ForSession, frozen=True):
    id: str


class QueueApi:
    def __init__(self, core: Core) -> None:
        self.core = core

    @operation("sessions.send")
    def send(self, params: Send, caller: Caller) -> Json:
        core = self.core
        params.check()
        if params.conversation is not None:
            check_text(params.conversation, "--conversation", 256)
        session, own = (
            core.sessions.named(params.session, caller, remote=True),
            core.sessions.of_caller(caller),
        )
        sender = own if params.sender is None else core.sessions.controlled(params.sender, caller)
        message = core.queue.add(
            session,
            "send" if sender or caller.descent or caller.untraced else "user",
            params.message,
            key=params.key,
            source=sender.id if sender else None,
            conversation_id=params.conversation or core.turns.conversation(sender.id if sender else None),
        )
        return core.queue.shown(message)

    @operation("sessions.wake")
    def wake(self, params: Wake, caller: Caller) -> Json:
        core = self.core
        params.check()
        if params.delay is not None and params.run_at is None:
            run_at = core.clock.now() + parse_duration(params.delay, "--delay")
        elif params.run_at is not None and params.delay is None:
            run_at = caller.instant(params.run_at, "--run-at")
        else:
            raise Invalid("A wake needs exactly one of --delay and --run-at.", "For example: --delay 5m")
        session = core.sessions.controlled(params.session, caller, remote=True)
        own = session if params.session == "self" else core.sessions.of_caller(caller)
        message = core.queue.add(
            session,
            "wake",
            params.message,
            run_at=run_at,
            key=params.key,
            source=own.id if own else None,
            conversation_id=core.turns.conversation(own.id if own else None),
        )
        return {**core.queue.shown(message), "warnings": outlook.warnings(core, session, caller)}

    @operation("sessions.queue.list")
    async def list_queue(self, params: ListQueue, caller: Caller) -> orjson.Fragment:
        ledger = self.core.ledger
        session = self.core.sessions.named(params.session, caller, remote=True)
        query = LISTED.format(-1 if params.limit is None else params.limit)
        if session.queued < _LONG_QUEUE:
            return orjson.Fragment(ledger.value(query, session.id))

        def read() -> str:
            with read_only(ledger.path) as db:
                return str((db.execute(query, (session.id,)).fetchone() or ["[]"])[0])

        return orjson.Fragment(await anyio.to_thread.run_sync(read))

    def _waiting(self, params: ForMessage, caller: Caller, verb: str) -> tuple[Session, Message]:
        session = self.core.sessions.named(params.session, caller, remote=True)
        message = self.core.queue.find(params.id)
        if not message or message.session_id != session.id:
            raise NotFound(
                f"Session {session.id} has no message {params.id[:60]!r}.",
                f"See `monitord sessions queue list {session.id}`.",
            )
        if message.state not in ("queued", "failed"):
            raise Refused(f"Message {message.id} is already {message.state}, so it cannot be {verb}.")
        return session, message

    @operation("sessions.queue.remove")
    def remove(self, params: ForMessage, caller: Caller) -> Json:
        _, message = self._waiting(params, caller, "removed")
        self.core.queue.remove(message)
        return self.core.queue.shown(message)

    @operation("sessions.queue.retry")
    def retry(self, params: ForMessage, caller: Caller) -> Json:
        session, message = self._waiting(params, caller, "retried")
        self.core.sessions.check_open(session)
        if message.state == "queued" and not message.retry_at:
            raise Refused(f"Message {message.id} has not failed. It is queued for its first turn.")
        self.core.queue.requeue(message)
        return self.core.queue.shown(message)

    @operation("sessions.next", waits=True)
    async def take_next(self, params: Await, caller: Caller) -> Json:
        core = self.core
        session = core.sessions.named(params.session, caller)
        if session.runner != "pull":
            raise Refused(
                f"Session {session.id} has the runner {session.runner}, which takes its messages.",
                "`next` is for sessions made without --agent and --exec.",
            )
        with wait_at_most(core, params.timeout, f"a message for session {session.id}"):
            while (
                not (message := core.turns.due(core.sessions.check_open(session))) or not caller.connected()
            ):
                await core.next_change(session.id)
                session = core.sessions.get(session.id)
        with core.ledger.transaction():
            turn = core.turns.begin(session, message)
            core.turns.end(turn, Outcome())
        return {**core.queue.shown(message), "prompt": turn.prompt, "late": turn.notes["late"]}
