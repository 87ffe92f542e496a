"""What every part of a daemon shares, and the supervision of its tasks."""

import errno
import sqlite3
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from monitord.clock import DAY, HOUR, Clock
from monitord.errors import Invalid
from monitord.paths import Paths
from monitord.sessions import model
from monitord.sessions.environments import Environments
from monitord.sessions.jobs import Jobs
from monitord.sessions.notices import Notices
from monitord.sessions.operations import Operations
from monitord.sessions.part import Part
from monitord.sessions.queue import Queue
from monitord.sessions.runners import ExecRunner, Runner
from monitord.sessions.store import Sessions
from monitord.sessions.targets import Targets
from monitord.sessions.turns import Turns
from monitord.storage.config import ConfigFile
from monitord.storage.ledger import STORAGE_ERRORS, Ledger
from monitord.storage.logs import Logs
from monitord.storage.views import Views
from monitord.timer import Timer


def describe_storage_error(error: BaseException) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT) or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
        return "the disk is full"
    if number in (errno.EMFILE, errno.ENFILE):
        return "the daemon is out of file descriptors"
    vague = getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
    return f"{error} (is the disk full?)" if vague else str(error)


class Core:
    tasks: TaskGroup  # Set by the host, before `start`.

    def __init__(self, paths: Paths, clock: Clock) -> None:
        self.paths = paths
        self.clock = clock
        self.started_at = clock.now()
        self.parts: list[Part] = []
        self.runners: dict[str, Runner] = {"exec": ExecRunner()}
        self.evaluators: Mapping[str, Callable[..., Any]] = {}  # Python goal evaluators, from `open_host`.
        self.operations = Operations()
        self.targets = Targets()
        self._watchers: dict[str, anyio.Event] = {}
        self._reported: dict[str, float] = {}
        self.timer = Timer(clock, self.report)
        self.config = ConfigFile(paths.config, self._config_mistake)
        self.ledger = Ledger(paths.ledger, self.report)
        try:
            self.ledger.migrate("sessions", model.MIGRATIONS)
            self.logs = Logs(paths, self.ledger, clock, self.timer, self.config)
            self.logs.on_trim = self._log_trimmed
            self.views = Views(paths, self.ledger)
            self.environments = Environments(self)
            self.jobs = Jobs(self)
            self.notices = Notices(self)
            self.sessions = Sessions(self)
            self.queue = Queue(self)
            self.turns = Turns(self)
        except BaseException:
            self.ledger.close()
            raise

    def start(self) -> None:
        self.spawn(self.timer.run)
        self.spawn(self.views.run)
        self.spawn(self.notices.deliver)
        self.jobs.start()
        for part in self.parts:
            part.start()
        for session_id, closed_at in self.ledger.all("SELECT id, closed_at FROM sessions"):
            if closed_at is None or closed_at > self.started_at - DAY:
                self.views.touch_all(session_id)  # The last daemon may have died with its views behind.
            if closed_at is None:
                self.changed(session_id)

    def close(self) -> None:
        self.logs.close()
        self.jobs.close()
        self.ledger.close()

    def part[P: Part](self, kind: type[P]) -> P:
        return next(part for part in self.parts if isinstance(part, kind))

    def changed(self, session_id: str) -> None:
        """Have the turn loop, the parts and any waiter look at this session again, after the commit."""
        self.ledger.after_commit(
            lambda: self.timer.set(("changed", session_id), 0, lambda: self._look_again(session_id)),
            first=True,
        )

    def _look_again(self, session_id: str) -> None:
        self.turns.consider(session_id)
        for part in self.parts:
            part.changed(session_id)
        self.sessions.settle(session_id)
        if watchers := self._watchers.pop(session_id, None):
            watchers.set()

    async def next_change(self, session_id: str) -> None:
        if session_id not in self._watchers:
            self._watchers[session_id] = anyio.Event()
        await self._watchers[session_id].wait()

    def spawn[*Args](self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run a task until it returns. If it raises it is run again, so it must pick up from the ledger."""
        self.tasks.start_soon(self._supervise, function, args, name=getattr(function, "__qualname__", None))

    async def _supervise(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        pause = 0.25
        while True:
            try:
                await function(*args)
                return
            except Exception as error:
                pause = min(pause * 2, 2 if self.report(error) else 60)
            await anyio.sleep(pause)

    async def persist[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call something that writes, and if the disk is full, wait and call it again until it is not."""
        while True:
            try:
                return function(*args)
            except STORAGE_ERRORS as error:
                self.report(error)
            await anyio.sleep(0.5)

    def report(self, error: Exception) -> bool:
        """Tell a person of an error that no caller will see. Returns whether it is one that passes by itself."""
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        passing = isinstance(error, STORAGE_ERRORS)
        cause = describe_storage_error(error) if passing else f"{type(error).__name__}: {error}"[:300]
        now = self.clock.now()
        if abs(now - self._reported.get(cause, 0)) > HOUR:
            self._reported = {**dict(list(self._reported.items())[-100:]), cause: now}
            trace = "".join(traceback.format_exception(error))
            text = f"monitord had to pause work because {cause}. It goes on when it can, and drops nothing."

            def record() -> None:
                with self.ledger.transaction():
                    self.logs.emit(None, "trace", kind="daemon/error", payload={"traceback": trace})
                    if passing:
                        self.notices.add(None, "storage", text, once="storage", again_after=HOUR)
                    else:
                        bug = f"monitord hit a bug ({cause}). The traceback is in `monitord logs --daemon`."
                        self.notices.add(None, "bug", bug, once="bug", again_after=HOUR)

            self.timer.set(("report", cause), 0, record)
        return passing

    def _config_mistake(self, mistake: Invalid) -> None:
        text = f"{mistake.cause} {mistake.fix or ''} Until that is mended, the earlier settings hold."
        self.timer.set("config mistake", 0, lambda: self.notices.add(None, "config", text))

    def _log_trimmed(self, session_id: str | None, size: int, position: int) -> None:
        closed = self.ledger.value("SELECT closed_at FROM sessions WHERE id = ?", session_id)
        # It takes the place of `session.closed` as the last event.
        ending = {"closed": True} if closed else {}
        self.logs.emit(session_id, "log.trimmed", bytes=size, position=position, **ending)
        text = (
            f"The log of {session_id or 'the daemon'} reached its size limit, so its oldest events are being dropped. "
            "Stop what floods it, or raise session_size and total_size under [logs] in config.toml."
        )
        with suppress(*STORAGE_ERRORS):
            self.notices.add(session_id, "log.trimmed", text, once=f"trimmed {session_id}")
