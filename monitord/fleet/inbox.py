"""The way into a host: what each item from another host does to the ledger."""

from contextlib import suppress
from typing import Any

import msgspec

from monitord.clock import DAY
from monitord.errors import Invalid, MonitordError, NotFound
from monitord.fleet.model import Cover, Letter, Mail, Recall, Refusal, Result
from monitord.fleet.outbox import Outbox
from monitord.sessions.core import Core
from monitord.sessions.model import STAND_IN, Message, Session, new_id
from monitord.sessions.operations import check_text
from monitord.sessions.queue import MAX_MESSAGE
from monitord.text import one_line, plural

_KEYS_KEPT = 30 * DAY
_MOST_FOLDED = 64 << 10


class Inbox:
    def __init__(self, core: Core, outbox: Outbox) -> None:
        self._core, self._outbox = core, outbox

    def receive(self, host: str, items: list[Any], *, automatic: bool) -> None:
        """All or nothing, so that a full disk leaves the batch in the database.

        An `automatic` caller cannot vouch for a person, or any session could pose as a worker and so as a person.
        """
        ledger, now = self._core.ledger, self._core.clock.now()
        with ledger.transaction():
            for raw in items:
                try:
                    item: Mail = msgspec.convert(raw, Mail)
                except msgspec.ValidationError as error:
                    self.unreadable(f"host {host}: {error}")
                    with suppress(msgspec.ValidationError):
                        self._refuse(host, msgspec.convert(raw, Cover), f"It could not be read: {error}.")
                    continue
                if automatic and isinstance(item, Letter) and item.origin == "user":
                    item = msgspec.structs.replace(item, origin="send")
                if ledger.execute("INSERT OR IGNORE INTO fleet_seen VALUES (?, ?)", item.key, now).rowcount:
                    self._carry_out(host, item)
            ledger.execute(
                "DELETE FROM fleet_seen WHERE rowid IN (SELECT rowid FROM fleet_seen WHERE at < ? LIMIT ?)",
                *(now - _KEYS_KEPT, 2 * len(items)),
            )

    def unreadable(self, what: str) -> None:
        text = (
            f"Something from the fleet could not be read, and was dropped ({one_line(what, 300)})."
            " Check that all hosts run the same version of monitord."
        )
        self._core.notices.add(None, "fleet.unreadable", text, once=text, again_after=DAY)

    def _carry_out(self, host: str, item: Mail) -> None:
        match item:
            case Letter():
                try:
                    self._deliver(host, item)
                except MonitordError as error:
                    self._refuse(host, item, error.cause)
            case Recall():
                self._recall(host, item)
            case Refusal():
                self._refused(host, item)
            case Result():
                self._ended(host, item)

    def _refuse(self, host: str, item: Letter | Recall | Cover, reason: str) -> None:
        refusal = Refusal(
            key=new_id("itm"), id=item.id, session=item.session, reason=reason, of_recall=type(item) is Recall
        )
        self._outbox.put(host, refusal)

    def _deliver(self, host: str, letter: Letter) -> None:
        core, now = self._core, self._core.clock.now()
        session = core.sessions.get(letter.session)
        if session.runner == STAND_IN:
            raise NotFound(f"Session {session.id} only stands in for {session.options['address']}.")
        check_text(letter.text, "The message", MAX_MESSAGE)
        if known := core.queue.find(letter.id):
            if known.session_id == session.id:
                return
            raise Invalid("A message of that id is already here. Has this host changed its name?")
        source = letter.source and f"{host}/{letter.source}"
        # A session is never a person, whatever the letter says.
        origin = "send" if letter.origin == "user" and source else letter.origin
        if origin in ("monitor", "schedule") and self._fold(session, origin, source, letter.text):
            return
        # The sender's times keep its order. They are capped so that a clock that runs ahead delays only wakes.
        delayed = origin == "wake" and letter.run_at > letter.created_at
        core.queue.add(
            session,
            origin,
            letter.text,
            id=letter.id,
            run_at=letter.run_at if delayed else min(letter.run_at, now),
            created_at=min(letter.created_at, now),
            key=letter.own_key,
            source=source or (f"{host}/" if origin == "send" else None),
            conversation_id=letter.conversation,
            data={"fleetHost": host},
        )

    def _fold(self, session: Session, origin: str, source: str | None, text: str) -> bool:
        """The sender folds only what it still has. Without this, a night offline would cost a turn per firing."""
        core = self._core
        waiting = core.queue.find(
            core.ledger.value(
                "SELECT id FROM messages INDEXED BY messages_by_source"
                " WHERE source = ? AND state = 'queued' AND session_id = ? AND origin = ? ORDER BY seq DESC LIMIT 1",
                *(source, session.id, origin),
            )
        )
        if not waiting or session.state == "closed":
            return False
        if origin == "monitor":
            text = f"{waiting.text}\n\n{text}"
            if len(text.encode()) > _MOST_FOLDED:
                return False
        core.queue.update(
            waiting, text=text, data={**waiting.data, "folded": waiting.data.get("folded", 0) + 1}
        )
        return True

    def _recall(self, host: str, recall: Recall) -> None:
        message = self._core.queue.find(recall.id)
        if not message or message.data.get("fleetHost") != host or message.state == "removed":
            return
        if message.state == "queued":
            self._core.queue.remove(message)
        else:
            self._refuse(host, recall, "Its turn had already started.")

    def _refused(self, host: str, refusal: Refusal) -> None:
        core, address, reason = self._core, f"{host}/{refusal.session}", one_line(refusal.reason, 500)
        message = core.queue.find(refusal.id)
        if message and core.sessions.get(message.session_id).options.get("address") != address:
            message = None
        if refusal.of_recall:
            text = f"Message {refusal.id} for {address} could not be removed: {reason}"
        else:
            text = f"Message {refusal.id} for {address} was refused: {reason}"
            if message and message.state != "removed" and message.session_id in self._outbox.stand_ins:
                core.queue.update(message, state="failed", error=reason)
                text += f" To send it again: `monitord sessions queue retry {address} {message.id}`."
        # A monitor or a schedule sends again and again, and one notice a day says as much.
        repeats = (
            message and message.origin in ("monitor", "schedule") and f"refused {address} {message.source}"
        )
        sender = self._sender(message) if message else None
        core.notices.add(
            sender, "fleet.refused", text, once=repeats or None, again_after=DAY, messageId=refusal.id
        )

    def _sender(self, message: Message) -> str:
        """The session that should hear of a message's fate. For a person or a schedule, the stand-in."""
        ledger = self._core.ledger
        if message.origin == "monitor":
            found = ledger.value("SELECT session_id FROM monitors WHERE id = ?", message.source)
        elif message.origin in ("send", "wake"):
            found = ledger.value("SELECT id FROM sessions WHERE id = ?", message.source)
        else:
            found = None
        return found or message.session_id

    def _ended(self, host: str, result: Result) -> None:
        core = self._core
        submitter = core.sessions.find(result.submitter) if result.submitter else None
        session_id = submitter.id if submitter and not submitter.closed_at else None
        where = result.session and f"{host}/{result.session}"
        error = result.error and one_line(result.error, 500)
        payload = {
            "jobId": result.job,
            "state": "failed" if error else "done",
            "session": where,
            "error": error,
        }
        core.logs.emit(session_id, "trace", kind="fleet/job-ended", payload=payload)
        if error:
            more = f" On host {host}, see `monitord logs {result.session}`." if where else ""
            text = f"Fleet job {result.job} failed: {error.rstrip('.')}.{more}"
            core.notices.add(session_id, "fleet.job.failed", text, jobId=result.job)


def prompt_note(message: Message) -> str | None:
    if not (host := message.data.get("fleetHost")):
        return None
    note = f"This message comes from the host {host}."
    if message.origin == "monitor":
        note += " The monitor and its log are there, not here."
    elif message.origin == "send" and not str(message.source).endswith("/"):
        note += f" To answer: `monitord sessions send {message.source} MESSAGE`."
    elif folded := message.data.get("folded"):
        note += f" It also stands for {plural(folded, 'earlier message')} of the same schedule."
    return note
