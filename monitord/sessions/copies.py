"""Notices that the state folder is a copy, and keeps it from touching the original or doing its work again.

A folder that was moved keeps its ledger's inode. One that was copied, or restored from a backup, does not.
"""

import os
import shutil
from contextlib import suppress
from typing import TYPE_CHECKING

from monitord.paths import Paths
from monitord.process.child import home_of_wrapper

if TYPE_CHECKING:
    from monitord.sessions.core import Core


class Copies:
    def __init__(self, core: Core) -> None:
        self._core = core

    def check(self) -> None:
        """Call before anything reads the jobs."""
        core, ledger = self._core, self._core.ledger
        inode, row = str(os.stat(core.paths.ledger).st_ino), ledger.one("SELECT * FROM folder")
        if row and (row["inode"], row["path"]) == (inode, os.fsencode(core.paths.home)):
            return
        original = os.fsdecode(row["path"]) if row else self._home_of_jobs()
        elsewhere = original is not None and self._is_another(original)
        copied = elsewhere or bool(row and row["inode"] != inode)
        if copied:  # These name the original's processes.
            shutil.rmtree(core.paths.join("jobs"), ignore_errors=True)
        with ledger.transaction():
            copies = (row["copies"] if row else 0) + copied
            ledger.execute(
                "REPLACE INTO folder VALUES (1, ?, ?, ?)", inode, os.fsencode(core.paths.home), copies
            )
            if copied:
                self._hold_everything(original if elsewhere else None)

    def _home_of_jobs(self) -> str | None:
        """Where the running commands belong, for a ledger that has yet to record its place."""
        jobs = self._core.paths.join("jobs")
        with suppress(FileNotFoundError):
            return next(filter(None, (home_of_wrapper(f"{jobs}/{name}") for name in os.listdir(jobs))), None)
        return None

    def _is_another(self, home: str) -> bool:
        with suppress(OSError):
            return not os.path.samefile(Paths(home).ledger, self._core.paths.ledger)
        return False

    def _hold_everything(self, original: str | None) -> None:
        core, ledger = self._core, self._core.ledger
        ledger.execute("REPLACE INTO copied_sessions SELECT id FROM sessions WHERE closed_at IS NULL")
        ledger.execute("UPDATE sessions SET state = 'paused', paused_by = NULL WHERE state != 'closed'")
        # As after a reboot, no job is then started, and no process is taken for one.
        ledger.execute("UPDATE jobs SET plan = CAST(json_set(CAST(plan AS TEXT), '$.boot', '') AS BLOB)")
        ledger.execute("UPDATE notices SET deliver_at = NULL WHERE deliver_at NOT NULL")
        text = (
            f"{core.paths.home} is a copy{f' of {original}' if original else ', or was restored from one'}, so its"
            " sessions are paused and it starts nothing. To let one go on here: `monitord sessions resume S`."
        )
        # While the original does the work, nobody needs to be called.
        core.notices.add(None, "copied", text, deliver=not original)

    def holds(self, session_id: str | None) -> bool:
        return bool(self._core.ledger.one("SELECT 1 FROM copied_sessions WHERE session_id = ?", session_id))

    def release(self, session_id: str) -> None:
        self._core.ledger.execute("DELETE FROM copied_sessions WHERE session_id = ?", session_id)

    def is_new(self, component: str) -> bool:
        """True once for each component after a copy. Call it in the transaction that holds the component's work."""
        ledger = self._core.ledger
        copies = ledger.value("SELECT copies FROM folder")
        if copies == (ledger.value("SELECT copies FROM copies_seen WHERE component = ?", component) or 0):
            return False
        ledger.execute("REPLACE INTO copies_seen VALUES (?, ?)", component, copies)
        return True
