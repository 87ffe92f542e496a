"""Each session's queue of messages."""

import math
import sqlite3
from typing import TYPE_CHECKING, Any

import orjson

from monitord.clock import iso
from monitord.errors import Refused
from monitord.sessions.model import STAND_IN, Json, Message, Session, dump, new_id
from monitord.sessions.takers import Takers

if TYPE_CHECKING:
    from monitord.sessions.core import Core

MAX_MESSAGE = 1 << 20
MAX_QUEUED = 200_000


def sql_time(column: str) -> str:
    """`clock.iso`, in SQL."""
    return f"replace(strftime('%Y-%m-%dT%H:%M:%fZ', {column}, 'unixepoch'), '.000Z', 'Z')"


# A message as users see it. It is SQL so that a long queue can be written out with no Python step per message.
_SHOWN = f"""json_object(
    'id', id, 'sessionId', session_id, 'origin', origin, 'text', text, 'runAt', {sql_time("run_at")},
    'createdAt', {sql_time("created_at")}, 'state', state, 'conversationId', conversation_id, 'source', source,
    'retryAt', {sql_time("retry_at")}, 'error', error)"""

LISTED = f"""SELECT '[' || coalesce((SELECT group_concat({_SHOWN}) FROM (
    SELECT * FROM messages WHERE session_id = ?1 AND state IN ('queued', 'failed') ORDER BY run_at, seq LIMIT {{}}
)), '') || ']' FROM sessions WHERE id = ?1"""


def _message(row: sqlite3.Row | None) -> Message | None:
    if row is None:
        return None
    values: list[Any] = [*row[:-2], orjson.loads(row["data"]), row["text"]]
    return Message(*values)


def _to_the_millisecond(when: float) -> float:
    """So that the time which users are shown is the very time that counts."""
    return math.floor(when * 1000 + 0.01) / 1000


class Queue:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.takers = Takers(core)
        core.views.define("queues", LISTED.format(-1))

    def add(
        self,
        session: Session,
        origin: str,
        text: str,
        *,
        run_at: float | None = None,
        key: str | None = None,
        source: str | None = None,
        conversation_id: str | None = None,
        data: Json | None = None,
        id: str | None = None,
        created_at: float | None = None,
    ) -> Message:
        """Queue a message, due now unless `run_at` says otherwise. A repeated `key` returns the first one.

        `id` and `created_at` are for a message that was made on another host.
        """
        core, now = self._core, _to_the_millisecond(created_at or self._core.clock.now())
        if key and (first := self.by_key(session.id, key)):
            return first
        core.sessions.check_open(session)
        # The other sources fold what they have to say, so each adds a bounded number.
        if origin in ("user", "send", "wake") and session.queued >= MAX_QUEUED:
            raise Refused(
                f"Session {session.id} already has the limit of {MAX_QUEUED:,} queued messages.",
                "Let it catch up, or remove some with `monitord sessions queue remove`.",
            )
        core.ledger.disk.check_room(len(text))
        if not conversation_id:
            conversation_id = core.turns.conversation(None if origin == "user" else session.id) or new_id(
                "conv"
            )
        run_at = now if run_at is None else _to_the_millisecond(run_at)
        message_id = id or new_id("msg")
        with core.ledger.transaction():
            seq = core.ledger.execute(
                "INSERT INTO messages (id, session_id, origin, run_at, created_at, state, conversation_id, key, source,"
                " data, text) VALUES (?, ?, ?, ?, ?, 'queued', ?, ?, ?, ?, ?)",
                *(
                    message_id,
                    session.id,
                    origin,
                    run_at,
                    now,
                    conversation_id,
                    key,
                    source,
                    dump(data or {}),
                    text,
                ),
            ).lastrowid
            assert seq is not None
            message = Message(
                *(seq, message_id, session.id, origin, run_at, now, "queued", conversation_id, key, source),
                *(0, None, None, None, data or {}, text),
            )
            self._announce(message)
            core.views.touch("queues", session.id)
            if not self._changes_nothing_yet(session, message):
                core.changed(session.id)
        return message

    def _changes_nothing_yet(self, session: Session, message: Message) -> bool:
        """A wake for later, behind another message. That one's turn will bring a new look at the session."""
        if message.origin != "wake" or message.run_at <= message.created_at or session.runner == STAND_IN:
            return False
        ahead = (
            "SELECT 1 FROM messages WHERE session_id = ? AND state = 'queued' AND run_at <= ? AND seq != ?"
        )
        return bool(self._core.ledger.one(ahead, session.id, message.run_at, message.seq))

    def _announce(self, message: Message, **fields: object) -> None:
        self._core.logs.emit(
            message.session_id,
            "message.queued",
            messageId=message.id,
            origin=message.origin,
            source=message.source,
            runAt=iso(message.run_at),
            conversationId=message.conversation_id,
            text=message.text,
            **fields,
        )

    def _touch(self, session_id: str) -> None:
        self._core.views.touch("queues", session_id)
        self._core.changed(session_id)

    def update(self, message: Message, **columns: Any) -> None:
        """Change a message in place. A source may change `text`, `data` and `run_at` while it is queued."""
        if "data" in columns:
            columns["data"] = dump(columns["data"])
        if "run_at" in columns:
            columns["run_at"] = _to_the_millisecond(columns["run_at"])
        settings = ", ".join(f"{column} = ?" for column in columns)
        with self._core.ledger.transaction():
            self._core.ledger.execute(
                f"UPDATE messages SET {settings} WHERE seq = ?", *columns.values(), message.seq
            )
            self._touch(message.session_id)

    def remove(self, message: Message, reason: str = "removed") -> None:
        with self._core.ledger.transaction():
            self.update(message, state="removed", retry_at=None)
            self._core.logs.emit(message.session_id, "message.removed", messageId=message.id, reason=reason)

    def requeue(self, message: Message) -> None:
        """Give a failed message, or one that waits to be tried again, a fresh start now."""
        with self._core.ledger.transaction():
            self.update(message, state="queued", attempts=0, failing_since=None, retry_at=None, error=None)
            if message.state == "failed":
                self._announce(message, retried=True)

    def clear(self, session_id: str) -> None:
        ledger = self._core.ledger
        for (message_id,) in ledger.all(
            "SELECT id FROM messages WHERE session_id = ? AND state = 'queued'", session_id
        ):
            self._core.logs.emit(session_id, "message.removed", messageId=message_id, reason="closed")
        ledger.execute(
            "UPDATE messages SET state = 'removed' WHERE session_id = ? AND state IN ('queued', 'failed')",
            session_id,
        )
        self._touch(session_id)

    def find(self, message_id: str | None) -> Message | None:
        return _message(self._core.ledger.one("SELECT * FROM messages WHERE id = ?", message_id))

    def by_key(self, session_id: str, key: str) -> Message | None:
        return _message(
            self._core.ledger.one("SELECT * FROM messages WHERE session_id = ? AND key = ?", session_id, key)
        )

    def first(self, session_id: str, count: int) -> list[Message]:
        rows = self._core.ledger.all(
            "SELECT * FROM messages WHERE session_id = ? AND state = 'queued' ORDER BY run_at, seq LIMIT ?",
            *(session_id, count),
        )
        return [message for row in rows if (message := _message(row))]

    def first_from_a_person(self, session_id: str) -> Message | None:
        return _message(
            self._core.ledger.one(
                "SELECT * FROM messages INDEXED BY messages_from_people"
                " WHERE session_id = ? AND state = 'queued' AND origin = 'user' ORDER BY run_at, seq LIMIT 1",
                session_id,
            )
        )

    def shown(self, message: Message) -> Json:
        shown: Json = orjson.loads(
            self._core.ledger.value(f"SELECT {_SHOWN} FROM messages WHERE seq = ?", message.seq)
        )
        return shown
