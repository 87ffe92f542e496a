"""Hands a pull session's messages to whoever calls `sessions next`.

The rules:

- A message is on its way for as long as its turn runs. That turn is in the ledger before the taker hears of it, so
  no other taker gets a message of the session meanwhile, even from the next daemon.
- The turn is done once the taker confirms it. For one that does not confirm, that is once the reply has been sent.
- Otherwise the message goes back to its place in the queue. If the taker may have used it, it is marked as a repeat.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

import msgspec

from monitord.clock import MINUTE
from monitord.process.platform import boot_id
from monitord.sessions.caller import Caller
from monitord.sessions.model import Message, Outcome, Session
from monitord.sessions.presence import LOOK_EVERY, Presence
from monitord.sessions.turn import Turn

if TYPE_CHECKING:
    from monitord.sessions.core import Core

# Whether the taker calls `sessions.confirm` before it uses the message, or after.
type Confirm = Literal["before", "after"]


class Taker(msgspec.Struct, frozen=True):
    """Stored in the turn's notes."""

    confirm: Confirm | None = None
    key: str | None = None  # With this, a taker that got no reply asks for the same message again.
    presence: Presence | None = None
    boot: str = ""


def _taker(turn: Turn) -> Taker:
    return msgspec.convert(turn.notes.get("taker", {}), Taker)


class Takers:
    def __init__(self, core: Core) -> None:
        self._core = core
        left = core.ledger.all(
            "SELECT session_id, turns.id FROM turns JOIN sessions ON sessions.id = session_id"
            " WHERE status = 'running' AND runner = 'pull'"
        )
        for session_id, turn_id in left:
            core.timer.set(turn_id, 0, partial(self._look, session_id, turn_id, lambda: False))

    def offer(
        self, session: Session, message: Message, caller: Caller, confirm: Confirm | None, key: str | None
    ) -> Turn:
        """Start the message's turn. With no `confirm`, the caller of this must call `confirm` or `release`."""
        core = self._core
        taker = Taker(confirm, key, Presence.of(caller) if confirm == "after" else None, boot_id())
        with core.ledger.transaction():
            turn = core.turns.begin(session, message)
            turn.note(taker=msgspec.to_builtins(taker))
        if confirm:
            core.timer.after(turn.id, LOOK_EVERY, partial(self._look, session.id, turn.id, caller.connected))
        return turn

    def offered(self, session_id: str, key: str | None) -> Turn | None:
        turn = self._core.turns.running(session_id) if key else None
        return turn if turn and _taker(turn).key == key else None

    def confirm(self, session_id: str, turn_id: str) -> bool:
        """Whether the message is the taker's. If not, it has gone back to the queue."""
        core = self._core
        if turn := self._running(session_id, turn_id):
            core.turns.end(turn, Outcome())
            core.timer.cancel(turn_id)
            return True
        query = "SELECT status FROM turns WHERE session_id = ? AND id = ? ORDER BY seq DESC LIMIT 1"
        return bool(core.ledger.value(query, session_id, turn_id) == "done")

    def release(self, session_id: str, turn_id: str, *, maybe_used: bool) -> None:
        core = self._core
        if not (turn := self._running(session_id, turn_id)):
            return
        message = turn.message
        data = {**message.data, "interrupted": True} if maybe_used else message.data
        outcome = Outcome(
            "retry", error="whoever took its message did not confirm that", details={"reason": "stopped"}
        )
        with core.ledger.transaction():
            # As a later attempt, it raises no notice. Nothing is wrong with the session, so it need not wait either.
            core.queue.update(message, attempts=1, data=data)
            core.turns.end(turn, outcome)
            if (message := turn.message).state == "queued":
                core.queue.requeue(message)
        core.timer.cancel(turn_id)

    def _running(self, session_id: str, turn_id: str) -> Turn | None:
        turn = self._core.turns.running(session_id)
        return turn if turn and turn.id == turn_id and "taker" in turn.notes else None

    def _look(self, session_id: str, turn_id: str, connected: Callable[[], bool]) -> None:
        """Release the message if its taker can no longer confirm it."""
        core = self._core
        if not (turn := self._running(session_id, turn_id)):
            return
        taker, timeout = _taker(turn), turn.session.turn_timeout
        age = core.awake.now() - (turn.deadline - timeout)
        if taker.presence:
            expected = taker.presence.lasts()
        else:  # One that cannot be seen gets a while to come back on a new connection.
            expected = connected() or (taker.confirm == "after" and age < MINUTE)
        if expected and age < timeout:
            core.timer.after(turn_id, LOOK_EVERY, partial(self._look, session_id, turn_id, connected))
        else:  # A power cut can undo a confirmation.
            self.release(session_id, turn_id, maybe_used=taker.confirm != "before" or taker.boot != boot_id())
