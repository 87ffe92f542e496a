"""Closes a session, and ends its turn, once the process that it was made for has gone. `monitord run` asks for that."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from monitord.sessions.caller import Caller
from monitord.sessions.presence import LOOK_EVERY, Presence

if TYPE_CHECKING:
    from monitord.sessions.core import Core

MIGRATIONS = [
    """
    CREATE TABLE attendants (
        session_id TEXT PRIMARY KEY REFERENCES sessions ON DELETE CASCADE,
        pid INTEGER NOT NULL,
        checksum INTEGER NOT NULL
    );
    """
]


class Attendants:
    def __init__(self, core: Core) -> None:
        self._core = core
        core.ledger.migrate("attendants", MIGRATIONS)
        self._is_there: dict[str, Callable[[], bool]] = {
            session_id: Presence(pid, checksum).lasts
            for session_id, pid, checksum in core.ledger.all("SELECT * FROM attendants")
        }
        if self._is_there:
            core.timer.set(self, 0, self._check_all)

    def add(self, session_id: str, caller: Caller) -> None:
        """Call in the transaction that makes the session. A process that cannot be seen is known by its connection."""
        core = self._core
        if presence := Presence.of(caller):
            core.ledger.execute("INSERT INTO attendants VALUES (?, ?, ?)", session_id, *presence)

        def watch() -> None:
            self._is_there[session_id] = presence.lasts if presence else caller.connected
            core.timer.set(self, 0, self._check_all)

        core.ledger.after_commit(watch)

    def remove(self, session_id: str) -> None:
        """Call in the transaction that records the session's end."""
        if session_id in self._is_there:
            self._core.ledger.execute("DELETE FROM attendants WHERE session_id = ?", session_id)
            self._core.ledger.after_commit(lambda: self._is_there.pop(session_id, None), first=True)

    def check(self, session_id: str) -> None:
        core = self._core
        if (is_there := self._is_there.get(session_id)) and not is_there():
            core.sessions.close(core.sessions.get(session_id), kill=True)

    def _check_all(self) -> None:
        for session_id in list(self._is_there):
            self.check(session_id)
        if self._is_there:
            self._core.timer.after(self, LOOK_EVERY, self._check_all)
