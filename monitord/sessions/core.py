"""What every part of a daemon shares."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio

from monitord.clock import DAY, HOUR, Clock
from monitord.errors import Invalid
from monitord.paths import Paths
from monitord.process.keeper import Keeper
from monitord.process.launch import check_fifos
from monitord.sessions import model
from monitord.sessions.clocks import Clocks
from monitord.sessions.copies import Copies
from monitord.sessions.environments import Environments
from monitord.sessions.holds import Holds
from monitord.sessions.jobs import Jobs
from monitord.sessions.notices import Notices
from monitord.sessions.operations import Operations
from monitord.sessions.part import Part
from monitord.sessions.queue import Queue
from monitord.sessions.runners import ExecRunner, Runner
from monitord.sessions.storage_watch import StorageWatch
from monitord.sessions.store import Sessions
from monitord.sessions.supervisor import Supervisor
from monitord.sessions.targets import Targets
from monitord.sessions.turns import Turns
from monitord.storage.config import ConfigFile
from monitord.storage.disk import Priority
from monitord.storage.ledger import Ledger
from monitord.storage.logs import Logs
from monitord.storage.views import Views
from monitord.timer import Timer

_PATROL_EVERY = 2.5  # A little less than the timer waits when idle, so that patrols wake nothing.


class Core(Supervisor):
    def __init__(
        self, paths: Paths, clock: Clock, config: ConfigFile | None = None, *, embedded: bool = False
    ) -> None:
        super().__init__()
        check_fifos(paths.home)
        self.embedded = embedded
        self.keeper = Keeper(paths)
        self.paths = paths
        self.clock = clock
        self.started_at = clock.now()
        # Each looks for what someone may have deleted or stopped, and mends it. They run every few seconds.
        self.patrols: list[Callable[[], object]] = []
        self._patrolled_at = time.monotonic()
        self.parts: list[Part] = []
        self.runners: dict[str, Runner] = {"exec": ExecRunner()}
        self.evaluators: Mapping[str, Callable[..., Any]] = {}  # Python goal evaluators, from `open_host`.
        self.operations = Operations()
        self.targets = Targets()
        self._watchers: dict[str, anyio.Event] = {}
        self.timer = Timer(clock, self.report)
        self.awake = self.timer.awake
        self.config = config or ConfigFile(paths.config)
        self.config.on_mistake = self._config_mistake
        self.ledger = Ledger(paths.ledger, self.report)
        try:
            self.ledger.migrate("sessions", model.MIGRATIONS)
            self.clocks = Clocks(self.ledger, clock, self.awake, self._queue_moved)
            self.logs = Logs(paths, self.ledger, clock, self.timer, self.config)
            self._storage_watch = StorageWatch(self)
            self.views = Views(paths, self.ledger)
            self.environments = Environments(self)
            self.notices = Notices(self)
            self.holds = Holds(self)
            self.copies = Copies(self)
            self.sessions = Sessions(self)
            self.queue = Queue(self)
            self.turns = Turns(self)
            self._begin_for_logs, self.ledger.on_begin = self.ledger.on_begin, self._on_begin
            self.environments.restore(self.keeper.inherit())
            self.copies.check()
            self.jobs = Jobs(self)
        except BaseException:
            self.keeper.close()
            self.ledger.close()
            raise

    def _on_begin(self) -> None:
        self._begin_for_logs()
        self.clocks.on_begin()

    def start(self) -> None:
        self.spawn(self.timer.run, self._each_round)
        self.spawn(self.views.run)
        self.spawn(self._storage_watch.run)
        self.spawn(self.notices.deliver)
        self.jobs.start()
        for part in self.parts:
            part.start()
        for session_id, closed_at in self.ledger.all("SELECT id, closed_at FROM sessions"):
            if closed_at is None or closed_at > self.started_at - DAY:
                self.views.touch_all(session_id)  # The last daemon may have died with its views behind.
            if closed_at is None:
                self.changed(session_id)
        self.patrols += [self.keeper.mend, self.jobs.patrol]
        # Last, so that the earlier keeper goes on trying if this daemon cannot start. A patrol retries this one.
        with suppress(OSError):
            self.ledger.disk.insist(self.keeper.start, priority=Priority.LEDGER)

    def _each_round(self) -> None:
        self.clocks.look_for_jump()
        if time.monotonic() - self._patrolled_at >= _PATROL_EVERY:
            self._patrolled_at = time.monotonic()
            for patrol in self.patrols:
                try:
                    patrol()
                except Exception as error:
                    self.report(error)

    def close(self) -> None:
        self.logs.close()
        self.jobs.close()
        self.keeper.close(kill=self.jobs.closing)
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

    def record_error(self, kind: str, text: str, trace: str) -> None:
        with self.ledger.transaction():
            self.logs.emit(None, "trace", kind="daemon/error", payload={"traceback": trace})
            self.notices.add(None, kind, text, once=kind, again_after=HOUR)

    def _queue_moved(self, session_id: str) -> None:
        self.views.touch("queues", session_id)
        self.changed(session_id)

    def _config_mistake(self, mistake: Invalid) -> None:
        text = f"{mistake.cause} {mistake.fix or ''} Until that is mended, the earlier settings hold."
        self.timer.set("config mistake", 0, lambda: self.notices.add(None, "config", text))
