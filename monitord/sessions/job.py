"""The one way to run a child. Monitors, turns, checks, judges and notifiers are all jobs.

A job outlives the daemon: its plan and its progress are in the ledger, and its command is under a wrapper.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import anyio
import anyio.lowlevel
import msgspec
from msgspec.structs import replace

from monitord.process.child import Child, signal_name
from monitord.process.launch import Command
from monitord.process.lines import MAX_LINE
from monitord.process.platform import boot_id
from monitord.sessions.model import Json, new_id
from monitord.sessions.output import Output, Progress, Reader, log_and_take
from monitord.storage.ledger import STORAGE_ERRORS

if TYPE_CHECKING:
    from monitord.sessions.core import Core

UNSWEPT = "job_turn"  # Starts the name of a turn's job, which has no `sweep`. Its folder alone then tells.


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    name: str = msgspec.field(default_factory=lambda: new_id("job"))  # Of its folder, and in its processes.
    boot: str = msgspec.field(default_factory=boot_id)
    session_id: str | None = None
    source: str | None = None  # The monitor or message under which its output is logged, if it is.
    deadline: float | None = None
    grace: float = 2.0  # From TERM to KILL.
    sweep: bool = True  # Its own exit also ends what it left in the background.
    tail: int = 4096  # How many of each stream's last bytes to keep.
    max_line: int = MAX_LINE


class Ending(NamedTuple):
    status: int | None  # The shell's. None if it is not known.
    reason: str | None  # `timeout`, `lost` or what `stop` was given. None if it ended by itself.
    stdout: str  # The tail.
    stderr: str
    memo: Json
    unseen: bool = False  # It was lost while no daemon ran, as in a reboot.

    @property
    def signal(self) -> str | None:
        return signal_name(self.status)

    @property
    def summary(self) -> str:
        """Completes "The command …"."""
        if self.reason == "lost":
            return "was lost, as in a reboot, so its exit code is unknown"
        if self.reason:
            return "reached its timeout and was killed" if self.reason == "timeout" else "was stopped"
        if self.signal:
            return f"was killed by {self.signal} (exit code {self.status})"
        return f"exited with code {self.status}"


class NeverRan(OSError):
    """The wrapper died before it started the command."""

    def __init__(self, problem: str = "") -> None:
        guess = "it died at once; is the disk or the process table full?"
        super().__init__(f"a command's shell could not be started ({problem or guess})")


class Job:
    __slots__ = ("_drained", "_following", "_waiting", "child", "core", "finished", "key", "plan", "progress")

    def __init__(self, core: Core, key: str, plan: Plan, progress: Progress) -> None:
        self.core = core
        self.key = key
        self.plan = plan
        self.progress = progress
        self.child: Child | None = None
        self._waiting: anyio.CancelScope | None = None
        self._following = self._drained = self.finished = False

    @property
    def folder(self) -> str:
        return self.core.paths.join("jobs", self.plan.name)

    @property
    def followed(self) -> bool:
        return self._following

    def attach(self) -> bool:
        """Pick up the command. False if it never ran."""
        self.child = self.child or Child.attach(self.folder)
        return self.child is not None

    def may_launch(self) -> bool:
        """Whether the command is wanted and surely never ran. A power cut may wipe the signs that it did."""
        return not self.attach() and not self.progress.reason and self.plan.boot == boot_id()

    def launch(self, command: Command) -> None:
        """Start the command. An OSError means that it did not run."""
        os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
        self.child = Child.start(self.folder, command, self.core.jobs.spawner)

    async def started(self) -> int | None:
        """The command's pid, or None if its wrapper died first."""
        assert self.child
        while self.child.running and not self.child.pid:
            await self.child.changed()
            await self.core.persist(self.child.refresh)
        return self.child.pid

    def check_ran(self) -> None:
        """Once `started` has returned: raise NeverRan if it is so, and let the next try launch the command."""
        if (child := self.child) and not child.wrapper and not self.progress.reason:
            self.child, self._drained = None, False
            child.release()
            child.remove()
            raise NeverRan(child.problem)

    def insert(self) -> None:
        """Put the job in the ledger, so that the next daemon picks it up. Call in a transaction."""
        core, encode = self.core, msgspec.json.encode
        core.ledger.execute(
            "INSERT INTO jobs VALUES (?, ?, ?)", self.key, encode(self.plan), encode(self.progress)
        )
        if self.plan.source and self.plan.session_id:
            core.logs.open_tally(self.plan.session_id, self.plan.source)
        core.ledger.after_commit(lambda: core.jobs.known.__setitem__(self.key, self), first=True)

    def save(self, progress: Progress) -> None:
        ledger = self.core.ledger
        with ledger.transaction(sync=False):
            if not self.finished:  # Another job may have the key by now.
                ledger.execute(
                    "UPDATE jobs SET progress = ? WHERE key = ?", msgspec.json.encode(progress), self.key
                )
            ledger.after_commit(lambda: setattr(self, "progress", progress), first=True)

    def stop(self, reason: str) -> None:
        """Have `follow` end the command and all that it started."""
        if not self.progress.reason:
            self.save(replace(self.progress, reason=reason))
        self.core.ledger.after_commit(self.interrupt)

    def interrupt(self) -> None:
        if self._waiting:
            self._waiting.cancel()

    def finish(self) -> None:
        """Forget the job. Call in the transaction that records its result. A command that still runs is ended."""
        core = self.core
        core.ledger.execute("DELETE FROM jobs WHERE key = ?", self.key)
        if self.plan.source and self.plan.session_id:
            core.logs.close_tally(self.plan.session_id, self.plan.source)
        core.ledger.after_commit(lambda: core.jobs.known.pop(self.key, None), first=True)
        core.ledger.after_commit(self.dispose, first=True)

    def dispose(self) -> None:
        """Get rid of the command and its folder."""
        if self.finished:
            return
        self.finished = True
        self.progress = replace(self.progress, reason=self.progress.reason or "stopped")
        self.interrupt()
        if self.child and self._drained:
            self._release(self.child)
            self.core.jobs.gone(self)
        else:
            self.core.jobs.leaving.add(self)
            self.core.spawn(self._end_and_release)

    async def _end_and_release(self) -> None:
        while self._following:
            await anyio.sleep(0.05)
        if self.attach() and self.child:
            self.child.refresh()
            if self.plan.sweep or self.child.status is None:
                await self.started()
                await self.child.end_tree(self.plan.grace)
            self._release(self.child)
        self.core.jobs.gone(self)

    def _release(self, child: Child) -> None:
        self.child = None
        child.release()
        try:
            child.remove()
        except OSError:
            self.core.spawn(self.core.persist, child.remove)

    async def follow(
        self, reader: Reader = log_and_take, on_output: Callable[[], object] | None = None
    ) -> Ending:
        """Wait for the command's end, and give `reader` each block of its output on the way.

        `on_output` is called before any new bytes are read, whole lines or not. Cancelling this leaves the
        command running.
        """
        await self.core.persist(self.attach)
        if not (child := self.child):
            return self._ending(None, unseen=True)
        outputs = [Output(self, stream, spool) for stream, spool in child.spools.items()]
        self._following, self._drained = True, False
        try:
            async with anyio.create_task_group() as readers:
                for output in outputs:
                    readers.start_soon(output.pump, reader, on_output)
                await self._await_end(child)
                for output in outputs:
                    output.seal()
            self._drained = True
        finally:
            self._following = False
        self.check_ran()
        return self._ending(child.status, child.found_ended)

    def _ending(self, status: int | None, unseen: bool) -> Ending:
        progress = self.progress
        stdout, stderr = (mark.tail.decode(errors="replace") for mark in (progress.stdout, progress.stderr))
        reason = progress.reason or ("lost" if status is None else None)
        return Ending(status, reason, stdout, stderr, progress.memo, unseen and reason == "lost")

    async def _await_end(self, child: Child) -> None:
        await self.started()
        with self.core.timer.move_on_at(self.plan.deadline) as self._waiting:
            if not self.progress.reason:
                await self._await_exit(child)
        await self.core.persist(child.refresh)
        if child.running and not self.progress.reason:
            self.progress = replace(self.progress, reason="timeout")
            with suppress(*STORAGE_ERRORS):  # A full disk must not keep it alive.
                self.save(self.progress)
        if self.plan.sweep or self.progress.reason or child.status is None:
            await child.end_tree(self.plan.grace)
        with anyio.move_on_after(5):
            await self._await_exit(child)

    async def _await_exit(self, child: Child) -> None:
        while child.running:
            await child.changed()
            await self.core.persist(child.refresh)
