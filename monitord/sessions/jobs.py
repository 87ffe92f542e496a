"""The jobs that a daemon knows, and the short way to run one for its result."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
import msgspec

from monitord.process.launch import Command
from monitord.process.spawner import Spawner
from monitord.sessions.job import UNSWEPT, Ending, Job, Plan
from monitord.sessions.output import Progress
from monitord.storage.ledger import STORAGE_ERRORS

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_CLAIM_WITHIN = 60.0
_SPAWNER_LINGERS = 1.0
_PATROLLED_AT_ONCE = 32  # Bounds what an idle daemon spends, however many commands run.


class Jobs:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.spawner = Spawner(core.paths.home)
        self.flood_lane = anyio.Lock()
        self.closing = False  # `stop_all` has begun, so nothing new may start.
        self.leaving: set[Job] = set()  # Out of the ledger, but not yet ended.
        self._unpatrolled: list[Job] = []
        self.known = {
            key: Job(
                core, key, msgspec.json.decode(plan, type=Plan), msgspec.json.decode(progress, type=Progress)
            )
            for key, plan, progress in core.ledger.all("SELECT * FROM jobs")
        }

    def start(self) -> None:
        core = self._core
        names = {job.plan.name for job in self.known.values()}
        with suppress(FileNotFoundError):
            for name in set(os.listdir(core.paths.join("jobs"))) - names:
                # A crash came before its row was written, or after the row was deleted.
                if name.startswith("job_"):
                    Job(core, name, Plan(name=name, sweep=not name.startswith(UNSWEPT)), Progress()).dispose()
        for job in self.known.values():
            self._await_claim(job)

    def _await_claim(self, job: Job) -> None:
        """A job that nobody follows, as when its module is disabled, still ends at its deadline."""
        if not job.plan.source and job.plan.deadline:
            when = max(job.plan.deadline, self._core.awake.now() + _CLAIM_WITHIN)
            self._core.timer.set(("unclaimed", job.key), when, partial(self.finish, job.key), awake=True)

    def patrol(self) -> None:
        """Look after the spawner and the next few commands. Call it every few seconds."""
        self.spawner.wake()
        self._unpatrolled = self._unpatrolled or [*self.known.values(), *self.leaving]
        for _ in range(min(_PATROLLED_AT_ONCE, len(self._unpatrolled))):
            self._unpatrolled.pop().patrol()

    def postpone(self, session_id: str, seconds: float) -> None:
        """Give the session's turn and commands this much longer, because they were suspended for that long."""
        with self._core.ledger.transaction(sync=False):
            for job in self.known.values():
                if job.plan.session_id == session_id:
                    job.postpone(seconds)

    def gone(self, job: Job) -> None:
        self.leaving.discard(job)
        self._core.timer.after(self.spawner, _SPAWNER_LINGERS, self._dismiss_spawner)

    def _dismiss_spawner(self) -> None:
        """Not while a wrapper lives: in a container, nothing else may be there to reap it."""
        if not self.known and not self.leaving:
            self.spawner.close()

    def close(self) -> None:
        self.spawner.close()
        for job in (*self.known.values(), *self.leaving):
            if job.child:
                job.child.close()
                job.child = None

    async def run(
        self, key: str, command: Command | Callable[[], Command], *, timeout: float, tail: int = 65536
    ) -> Ending:
        """Run a command whose output is not logged, such as a check, and return how it ended.

        Until `finish(key)`, calling this again, in this daemon or the next, joins the same run. So call `finish`
        in the transaction that records the result, or at any time to kill the command. A command that
        cannot be started in its directory ends with status 126.
        """
        core = self._core
        await self._hold_if_closing()
        while key in self.known and self.known[key].followed:  # By a task that has just been cancelled.
            await anyio.sleep(0.01)
        core.timer.cancel(("unclaimed", key))
        if not (job := self.known.get(key)):
            job = Job(core, key, Plan(deadline=core.awake.now() + timeout, tail=tail), Progress())
            with core.ledger.transaction():
                job.insert()
        if job.may_launch():
            command = command() if callable(command) else command
            try:
                job.launch(command)
            except OSError as error:
                if error.filename != command.cwd:
                    raise
                return Ending(126, None, "", f"Cannot enter {command.cwd}: {error.strerror}.\n", {})
        try:
            ending = await job.follow()
        except anyio.get_cancelled_exc_class():
            if self.known.get(key) is job:
                self._await_claim(job)
            raise
        # Being killed with the daemon is no result. The next daemon runs it anew.
        await self._hold_if_closing()
        return ending

    async def _hold_if_closing(self) -> None:
        if self.closing:
            await anyio.sleep_forever()

    def finish(self, key: str) -> None:
        if job := self.known.get(key):
            with self._core.ledger.transaction():
                job.finish()

    async def stop_all(self) -> None:
        """End every command, and wait until each end is on record."""
        self.closing = True
        for job in list(self.known.values()):
            try:
                if job.plan.source:
                    job.stop("stopped")
                else:
                    self.finish(job.key)
            except STORAGE_ERRORS:  # The next daemon will find it lost.
                del self.known[job.key]
                job.dispose()
        grace = max((job.plan.grace for job in (*self.known.values(), *self.leaving)), default=0)
        with anyio.move_on_after(grace + 60):
            while self.leaving or any(job.plan.source for job in self.known.values()):
                await anyio.sleep(0.01)
