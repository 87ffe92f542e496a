"""The way out of a host.

`HOST/S` is a local session, a *stand-in*, in which no turn ever starts. Its messages wait in its queue, where
they fold and can be removed, until the worker has a database to put them in. Only then do they move to the
outbox, where they stay until the worker says that the database has them.
"""

import re
from collections.abc import Iterator
from itertools import islice

import anyio
import orjson

from monitord.clock import DAY, MINUTE
from monitord.errors import Invalid
from monitord.fleet.model import SESSION, Letter, Mail, Recall, Submission, check_name
from monitord.fleet.tables import free_id
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import STAND_IN, Json, Message, Session, dump, new_id
from monitord.sessions.runners import Runner
from monitord.sessions.store import Setup

_BATCH, _BATCH_SIZE = 40, 1 << 20  # A batch is one transaction on each host, and must not hold up its loop.
_STUCK = 5 * MINUTE
_PRESENT = 10.0  # A worker that has asked for mail this recently is taken to be there.
NO_WORKER = (
    "This host's fleet worker is not running, or cannot reach the database, so what is sent waits here."
)


class StandIn(Runner):
    """Is never ready, so that no brake, timeout or end of retries can touch a message that waits."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def check(self, setup: Setup, caller: Caller) -> Setup:
        raise Invalid(f"The runner name {STAND_IN!r} is monitord's own.", "Name a remote session as HOST/S.")

    async def ready(self, session: Session) -> None:
        await anyio.sleep_forever()

    def describe(self, session: Session) -> Json:
        return {"remote": session.options["address"]}

    def warnings(self, session: Session) -> list[str]:
        return self._outbox.warnings()


class Outbox:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.stand_ins = {row[0] for row in core.ledger.all("SELECT session_id FROM fleet_routes")}
        self._news = anyio.Event()
        self._takers = 0
        self._last_taken = 0.0
        self._watching = False

    def stand_in(self, host: str, name: str) -> Session:
        core, address = self._core, f"{check_name(host, 'host')}/{name}"
        if name == "self" or not re.fullmatch(SESSION, name):
            raise Invalid(f"{name[:140]!r} cannot be the id of a session on host {host}.", "Write HOST/ID.")
        if known := core.ledger.value("SELECT session_id FROM fleet_routes WHERE address = ?", address):
            return core.sessions.get(known)
        with core.ledger.transaction():
            setup = Setup(STAND_IN, {"address": address}, "/", max_turns_per_hour=0)
            session = core.sessions.create(setup, id=free_id(core, f"{name}.at.{host}"))
            core.ledger.execute("INSERT INTO fleet_routes VALUES (?, ?)", session.id, address)
            core.ledger.after_commit(lambda: self.stand_ins.add(session.id), first=True)
        return session

    def closing(self, session: Session) -> None:
        """The next use of its address makes a new stand-in."""
        self._core.ledger.execute("DELETE FROM fleet_routes WHERE session_id = ?", session.id)
        self._core.ledger.after_commit(lambda: self.stand_ins.discard(session.id), first=True)
        self._core.ledger.after_commit(self.ring)

    def put(self, host: str | None, item: Mail | Submission) -> None:
        ledger = self._core.ledger
        with ledger.transaction():
            ledger.execute("INSERT INTO fleet_outbox VALUES (NULL, ?, ?)", host, dump(item))
            ledger.after_commit(self.ring)

    def ring(self) -> None:
        """There may be something to send."""
        self._news.set()
        self._news = anyio.Event()
        self._watch()

    @property
    def length(self) -> int:
        """Rows leave only from the front, so they need not be counted."""
        query = "SELECT (SELECT max(seq) FROM fleet_outbox) - (SELECT min(seq) FROM fleet_outbox) + 1"
        return self._core.ledger.value(query) or 0

    @property
    def waiting(self) -> int:
        """All that has not reached the database, whether it is due or not."""
        queued: int = self._core.ledger.value(
            "SELECT (SELECT coalesce(sum(queued), 0) FROM fleet_routes JOIN sessions ON id = session_id)"
            " + (SELECT count(*) FROM fleet_wakes WHERE step = 'recall')"
            " - (SELECT count(*) FROM fleet_wakes WHERE step = 'ahead')"
        )
        return self.length + queued

    @property
    def relayed(self) -> bool:
        return bool(self._takers) or self._core.awake.now() - self._last_taken < _PRESENT

    def warnings(self) -> list[str]:
        return (
            [] if self.relayed else [f"{NO_WORKER} See `monitord fleet status`, and `monitord fleet join`."]
        )

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self._core.timer.after(self, _STUCK, self._complain)

    def _complain(self) -> None:
        if not self.relayed and self.waiting:
            (text,) = self.warnings()
            self._core.notices.add(None, "fleet.stuck", text, once="fleet stuck", again_after=DAY)
        self._watching = False
        if self.waiting:
            self._watch()

    def acknowledge(self, seq: int) -> None:
        # If a power cut undoes this, the rows are sent again, and their keys make that harmless.
        with self._core.ledger.transaction(sync=False):
            self._core.ledger.execute("DELETE FROM fleet_outbox WHERE seq <= ?", seq)

    async def take(self) -> list[Json]:
        """For the worker: the next batch, as soon as there is one."""
        self._takers += 1
        try:
            while not (batch := self.peek()):
                if self._fill():
                    await anyio.lowlevel.checkpoint()
                else:
                    await self._news.wait()
            self._last_taken = self._core.awake.now()
            return batch
        finally:
            self._takers -= 1

    def peek(self) -> list[Json]:
        batch, size = [], 0
        for seq, host, item in self._core.ledger.execute("SELECT * FROM fleet_outbox LIMIT ?", _BATCH):
            batch.append({"seq": seq, "to": host, "item": orjson.Fragment(item)})
            if (size := size + len(item)) > _BATCH_SIZE:
                break
        return batch

    def _fill(self) -> bool:
        """Move a batch to the outbox. Returns whether anything was done."""
        core, size = self._core, 0
        if not (steps := list(islice(self._steps(), _BATCH))):
            return False
        with core.ledger.transaction():
            for step, message_id, address in steps:
                host, _, session = address.partition("/")
                if step == "recall":
                    core.ledger.execute("DELETE FROM fleet_wakes WHERE message_id = ?", message_id)
                    self.put(host, Recall(key=new_id("itm"), id=message_id, session=session))
                    continue
                message = core.queue.find(message_id)
                assert message
                self._send(message, address, early=step == "new")
                if (size := size + len(message.text)) > _BATCH_SIZE:
                    break
        return True

    def _steps(self) -> Iterator[tuple[str, str, str]]:
        """What is to be done, each with its message's id and address. Due messages keep their queue's order."""
        ledger, now = self._core.ledger, self._core.clock.now()
        # Recalls go first: one that waited behind a backlog could come too late.
        for message_id, address in ledger.all(
            "SELECT message_id, address FROM fleet_wakes WHERE step != 'ahead' AND step = 'recall' LIMIT ?",
            _BATCH,
        ):
            yield "recall", message_id, address
        due = set()
        for session_id, address in ledger.all(
            "SELECT id, address FROM fleet_routes CROSS JOIN sessions s ON id = session_id"
            " WHERE queued AND state = 'open'"
            " ORDER BY (SELECT min(run_at) FROM messages WHERE session_id = s.id AND state = 'queued')"
        ):
            for message_id, run_at, created_at in ledger.all(
                "SELECT id, run_at, created_at FROM messages WHERE session_id = ? AND state = 'queued'"
                " ORDER BY run_at, seq LIMIT ?",
                *(session_id, _BATCH),
            ):
                if run_at > max(now, created_at):
                    break
                due.add(message_id)
                yield "due", message_id, address
        for message_id, address in ledger.all(
            "SELECT message_id, address FROM fleet_wakes CROSS JOIN fleet_routes USING (address)"
            " CROSS JOIN sessions ON id = session_id WHERE step != 'ahead' AND step = 'new' AND state = 'open' LIMIT ?",
            _BATCH,
        ):
            if message_id not in due:
                yield "new", message_id, address

    def _send(self, message: Message, address: str, *, early: bool) -> None:
        core = self._core
        if not core.ledger.one(
            "SELECT 1 FROM fleet_wakes WHERE message_id = ? AND step = 'ahead'", message.id
        ):
            host, _, session = address.partition("/")
            self.put(host, _letter(message, session))
            core.logs.emit(message.session_id, "message.sent", messageId=message.id, to=address)
        if early:
            core.ledger.execute("UPDATE fleet_wakes SET step = 'ahead' WHERE message_id = ?", message.id)
        else:
            core.queue.update(message, state="done")


def _letter(message: Message, session: str) -> Letter:
    return Letter(
        key=new_id("itm"),  # Not the message's id, as one that was refused may be sent again.
        id=message.id,
        session=session,
        origin=message.origin,  # type: ignore[arg-type]
        text=message.text,
        run_at=message.run_at,
        created_at=message.created_at,
        conversation=message.conversation_id,
        source=message.source,
        own_key=message.key if message.origin in ("user", "send", "wake") else None,
    )
