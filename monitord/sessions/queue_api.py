"""The socket methods that put messages in a queue, list them and take them out."""

from typing import Annotated

import anyio
import msgspec
import orjson
from msgspec.structs import replace

from monitord.clock import iso, parse_duration
from monitord.errors import Invalid, NotFound, Refused
from monitord.sessions import outlook
from monitord.sessions.caller import Caller, Reply
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Message, Session
from monitord.sessions.operations import ForSession, Params, check_text, operation
from monitord.sessions.queue import LISTED, MAX_MESSAGE
from monitord.sessions.session_api import Await, wait_at_most
from monitord.sessions.takers import Confirm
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


class Next(Await, frozen=True):
    confirm: Confirm | None = None
    key: Annotated[str, msgspec.Meta(max_length=512)] | None = None


class ForTurn(Params, frozen=True):
    session: str  # The `sessionId` and `turnId` that `sessions.next` gave.
    id: str


class Release(ForTurn, frozen=True):
    used: bool = False  # Some of it got through, so its next delivery says that it is a repeat.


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
        session, message = self._waiting(params, caller, "removed")
        sent_it = message.origin in ("send", "wake") and message.source == self.core.sessions.actor(caller)
        if not sent_it:
            self.core.sessions.made_by(session, caller, "remove a message of")
        self.core.queue.remove(message)
        return self.core.queue.shown(message)

    @operation("sessions.queue.retry")
    def retry(self, params: ForMessage, caller: Caller) -> Json:
        session, message = self._waiting(params, caller, "retried")
        self.core.sessions.check_open(session)
        if message.state == "queued" and not message.retry_at:
            raise Refused(f"Message {message.id} has not failed. It is queued for its first turn.")
        own = self.core.sessions.of_caller(caller)
        automatic = own or caller.descent or caller.untraced
        if (
            automatic and message.retry_at
        ):  # Such tries are not braked, so only their pace keeps them from looping.
            raise Refused(
                f"Message {message.id} will be tried again at {iso(message.retry_at)}.",
                "Only the operator can bring that forward.",
            )
        with self.core.ledger.transaction():
            if automatic and message.origin == "user":  # It is not the person who asks this time.
                source = own.id if own else None
                self.core.queue.update(message, origin="send", source=source)
                message = replace(message, origin="send", source=source)
            self.core.queue.requeue(message)
        return self.core.queue.shown(message)

    @operation("sessions.next", waits=True)
    async def take_next(self, params: Next, caller: Caller) -> Json | Reply:
        core = self.core
        session = core.sessions.named(params.session, caller)
        if session.runner != "pull":
            raise Refused(
                f"Session {session.id} has the runner {session.runner}, which takes its messages.",
                "`next` is for sessions made without --agent and --exec.",
            )
        takers = core.queue.takers
        turn = takers.offered(session.id, params.key)
        with wait_at_most(core, params.timeout, f"a message for session {session.id}"):
            while not turn:
                if (message := core.turns.due(core.sessions.check_open(session))) and caller.connected():
                    turn = takers.offer(session, message, caller, params.confirm, params.key)
                else:
                    await core.next_change(session.id)
                    session = core.sessions.get(session.id)
        assert turn
        facts = {name: turn.notes[name] for name in ("prompt", "late", "redelivered")}
        delivery = {**core.queue.shown(turn.message), **facts, "turnId": turn.id}
        if params.confirm:
            return delivery

        def settle(sent: bool, turn_id: str = turn.id) -> None:
            if sent:
                takers.confirm(session.id, turn_id)
            else:
                takers.release(session.id, turn_id, maybe_used=False)

        return Reply({**delivery, "state": "done"}, settle)

    @operation("sessions.confirm")
    def confirm(self, params: ForTurn, caller: Caller) -> bool:
        """Record that a message from `sessions.next` has arrived. False if it had gone back to the queue."""
        return self.core.queue.takers.confirm(params.session, params.id)

    @operation("sessions.release")
    def release(self, params: Release, caller: Caller) -> None:
        """Put a message from `sessions.next` back in its place."""
        self.core.queue.takers.release(params.session, params.id, maybe_used=params.used)
