"""Looks after the ledger and the disk while the daemon runs, and tells a person what became of them."""

import math
import os
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio

from monitord.clock import DAY, HOUR
from monitord.errors import Refused
from monitord.storage.disk import Priority
from monitord.storage.ledger import STORAGE_ERRORS
from monitord.storage.vacuum import make_shrinkable

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_EVERY = 3.0
_REBUILT_AT_START = 512 << 20  # Callers wait for a start, and give up after a minute.


class StorageWatch:
    def __init__(self, core: Core) -> None:
        self._core, self._disk = core, core.ledger.disk
        self._told_at = -math.inf
        core.logs.on_trim = self._trimmed
        core.ledger.on_put_back = self._put_back
        self._disk.on_full = self._full
        with suppress(*STORAGE_ERRORS):  # Now, since a rebuild during a prune would hold up every call.
            make_shrinkable(core.ledger, min(self._disk.free() // 3, _REBUILT_AT_START))
        self._disk.leave_room(Priority.LEDGER)  # For the daemon's sockets.
        if self._disk.full:
            self._full()
        if core.ledger.is_new and core.logs.has_sessions:
            self._tell(
                "ledger",
                f"{core.ledger.path} was missing, so monitord has started anew. Earlier sessions, with their wakes,"
                f" monitors and goals, are gone. Their logs are still in {core.paths.join('sessions')}.",
            )

    async def run(self) -> None:
        core = self._core
        while True:
            await anyio.sleep(_EVERY)
            with suppress(Refused, FileNotFoundError):  # Either ends the daemon.
                core.ledger.check()
                core.logs.look_at_clock()
                core.logs.look_at_disk()

    def _tell(self, kind: str, text: str, once: str | None = None) -> None:
        """By the timer, since this may be called from within a commit."""
        core = self._core
        core.timer.set(
            (self, kind), 0, lambda: core.notices.add(None, kind, text, once=once, again_after=HOUR)
        )

    def _full(self) -> None:
        now = self._core.awake.now()
        if now - self._told_at > HOUR:
            self._told_at = now
            what = "Your quota on the disk" if self._disk.over_quota else "The disk"
            self._tell(
                "storage",
                f"{what} that holds {self._core.paths.home} is full. Wakes, notices and stops go on for a while"
                " from monitord's reserve, and commands that print much are paused. Free some space:"
                " `monitord sessions prune` deletes closed sessions.",
                once="storage",
            )

    def _put_back(self) -> None:
        ledger = self._core.ledger
        with ledger.transaction():  # Else the next daemon would take the new file for a copy.
            ledger.execute("UPDATE folder SET inode = ?", str(os.stat(ledger.path).st_ino))
        self._tell(
            "ledger",
            f"{ledger.path}, or its journal, was deleted while the daemon ran. monitord has put it back,"
            " and nothing was lost. To start anew, run `monitord daemon stop --kill` first.",
        )

    def _trimmed(self, session_id: str | None, size: int, position: int, for_disk: bool) -> None:
        core = self._core
        closed = core.ledger.value("SELECT closed_at FROM sessions WHERE id = ?", session_id)
        # It takes the place of `session.closed` as the last event.
        ending = {"closed": True} if closed else {}
        core.logs.emit(session_id, "log.trimmed", bytes=size, position=position, **ending)
        log = f"log of {session_id or 'the daemon'}"
        with suppress(*STORAGE_ERRORS):
            if for_disk:
                text = (
                    f"The disk is short of space ({self._disk.free() >> 20:,} MiB free), so the oldest events in the"
                    f" {log} are being dropped. Stop what floods it, or free some space."
                )
                core.notices.add(session_id, "log.trimmed", text, once=f"disk {session_id}", again_after=DAY)
            else:
                text = (
                    f"The {log} reached its size limit, so its oldest events are being dropped. "
                    "Stop what floods it, or raise session_size and total_size under [logs] in config.toml."
                )
                core.notices.add(session_id, "log.trimmed", text, once=f"trimmed {session_id}")
