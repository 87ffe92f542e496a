"""Notices: what a person should hear about, and getting it to them."""

import math
import os
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import anyio
import orjson

from monitord import programs
from monitord.clock import iso
from monitord.errors import Refused
from monitord.masking import mask
from monitord.paths import replace_file
from monitord.process.launch import Command
from monitord.process.wrapper import shell
from monitord.sessions.job import NOTIFIER, Ending
from monitord.sessions.model import Json, dump, new_id
from monitord.storage.ledger import STORAGE_ERRORS
from monitord.text import harmless, one_line, printable

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_NOTIFY_TIMEOUT = 60.0
_NOTIFY_RETRIES = (10.0, 60.0, 600.0)


def _desktop_argv(notice: Json) -> list[str] | None:
    title, body = f"monitord: {notice['sessionId'] or 'daemon'}", one_line(notice["text"], 500)
    if sys.platform == "darwin":
        script = [
            "on run argv",
            "display notification (item 2 of argv) with title (item 1 of argv)",
            "end run",
        ]
        return ["/usr/bin/osascript", *(word for line in script for word in ("-e", line)), title, body]
    if program := programs.system("notify-send"):
        # notify-send expands backslash escapes in the body, and servers read it as markup.
        body = body.replace("\\", "\\\\").replace("&", "&amp;").replace("<", "&lt;")
        return [program, "--app-name=monitord", "--", title, body]
    return None


def _shown(session_id: str | None, kind: str, text: str, now: float, conversation_id: str | None) -> Json:
    return {
        "id": new_id("ntc"),
        "sessionId": session_id,
        "kind": kind,
        "text": text,
        "createdAt": iso(now),
        "conversationId": conversation_id,
    }


class Notices:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._added = anyio.Event()

    def add(
        self,
        session_id: str | None,
        kind: str,
        text: str,
        *,
        once: str | None = None,
        again_after: float = math.inf,
        deliver: bool = True,
        **fields: object,
    ) -> Json | None:
        """Raise a notice, unless one with the same `once` was raised less than `again_after` seconds ago.

        Secrets in it are masked. Without `deliver` it is only listed, and not given to `notify`.
        """
        core, now = self._core, self._core.clock.now()
        if once and core.ledger.one(
            "SELECT 1 FROM notices WHERE once = ? AND created_at > ?", once, now - again_after
        ):
            return None
        turn = core.turns.running(session_id) if session_id else None
        text = mask(harmless(printable(text)), core.environments.secrets())
        notice = _shown(session_id, kind, text, now, turn.conversation_id if turn else None) | fields
        with core.ledger.transaction():
            core.ledger.execute(
                "INSERT INTO notices (session_id, created_at, once, deliver_at, shown) VALUES (?, ?, ?, ?, ?)",
                *(
                    session_id,
                    now,
                    once,
                    0 if deliver and not core.copies.holds(session_id) else None,
                    dump(notice),
                ),
            )
            session = core.sessions.find(session_id) if session_id else None
            core.logs.emit(session_id if session and not session.closed_at else None, "notice", **notice)
            core.ledger.after_commit(self._ring)
        return notice

    async def call_out(self, kind: str, text: str) -> None:
        """Hand a notice to the `notify` command or the desktop, once, when the ledger cannot store it."""
        core = self._core
        notice = _shown(None, kind, harmless(printable(text)), core.clock.now(), None)
        script, env = core.config.current.notify, dict(os.environ)
        with suppress(Refused, *STORAGE_ERRORS):
            env = core.environments.for_command(None)
        if argv := [shell(), "-c", script] if script else _desktop_argv(notice):
            with suppress(OSError), anyio.move_on_after(10, shield=True):
                await anyio.run_process(
                    argv,
                    input=orjson.dumps(notice) + b"\n",
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    check=False,
                    cwd=core.paths.home,
                    env=env,
                )

    def _ring(self) -> None:
        self._added.set()
        self._added = anyio.Event()

    async def added(self) -> None:
        await self._added.wait()

    def listed(self, after: int, session_id: str | None, limit: int) -> list[Json]:
        """Oldest first: the first `limit` past `after`, or with `after` 0 the latest `limit`."""
        rows = self._core.ledger.all(
            f"SELECT seq, read, shown FROM notices WHERE seq > ?1 AND (?2 IS NULL OR session_id = ?2)"
            f" ORDER BY seq {'ASC' if after else 'DESC'} LIMIT ?3",
            *(after, session_id, limit),
        )
        return [
            {**orjson.loads(shown), "seq": seq, "read": bool(read)}
            for seq, read, shown in sorted(map(tuple, rows))
        ]

    def mark_read(self, notices: list[Json]) -> None:
        if unread := [(notice["seq"],) for notice in notices if not notice["read"]]:
            with self._core.ledger.transaction(sync=False):
                self._core.ledger.execute_many("UPDATE notices SET read = 1 WHERE seq = ?", unread)

    def unread(self) -> int:
        return int(self._core.ledger.value("SELECT count(*) FROM notices WHERE NOT read"))

    async def deliver(self) -> None:
        """Hand each notice to the `notify` command or the desktop, one at a time."""
        core = self._core
        while True:
            row = core.ledger.one(
                "SELECT * FROM notices WHERE deliver_at IS NOT NULL ORDER BY deliver_at, seq LIMIT 1"
            )
            if row and row["deliver_at"] <= core.awake.now():
                await self._deliver(row["seq"], row["shown"], row["attempts"])
            else:
                with core.timer.move_on_at(row["deliver_at"] if row else None, awake=True):
                    await self.added()

    def _note_for_doctor(self, script: str, ending: Ending) -> None:
        """`doctor` cannot try the `notify` command without calling a person, so it goes by the last run."""
        path = self._core.paths.join("notify-failed.json")
        with suppress(OSError):
            if ending.status == 0:
                os.unlink(path)
            else:
                replace_file(
                    path, orjson.dumps({"notify": script, "result": ending.summary, "stderr": ending.stderr})
                )

    async def _deliver(self, seq: int, shown: str, attempts: int) -> None:
        core, key, retry_at = self._core, f"{NOTIFIER} {seq}", None
        env, script = core.environments.for_command(None), core.config.current.notify
        ending = None
        if script:
            command = Command(script, core.paths.home, env, shown.encode() + b"\n")
            ending = await core.jobs.run(key, command, timeout=_NOTIFY_TIMEOUT, tail=1024)
            self._note_for_doctor(script, ending)
        elif argv := _desktop_argv(orjson.loads(shown)):
            await core.jobs.run(key, Command.of(argv, "/", env), timeout=10, tail=1024)
        with core.ledger.transaction(sync=False):
            core.jobs.finish(key)
            if ending and ending.status != 0:
                payload = {"notice": seq, "result": ending.summary, "stderr": ending.stderr}
                core.logs.emit(None, "trace", kind="daemon/notify-failed", payload=payload)
                if attempts < len(_NOTIFY_RETRIES):
                    retry_at = core.awake.now() + _NOTIFY_RETRIES[attempts]
            core.ledger.execute(
                "UPDATE notices SET deliver_at = ?, attempts = attempts + 1 WHERE seq = ?", retry_at, seq
            )
        await anyio.sleep(0)
