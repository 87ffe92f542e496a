"""The one way to run a child. Monitors, turns, checks, judges and notifiers are all jobs.

A job outlives the daemon: its plan and its progress are in the ledger, and its command is under a wrapper.
"""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio
import anyio.lowlevel
import msgspec
from msgspec.structs import replace

from monitord.clock import DAY
from monitord.process import tree
from monitord.process.child import STREAMS, Child, signal_name
from monitord.process.launch import Command
from monitord.process.lines import MAX_LINE
from monitord.process.platform import boot_id
from monitord.sessions.model import Json, new_id
from monitord.sessions.output import Mark, Output, Progress, Reader, log_and_take
from monitord.storage.disk import Priority
from monitord.storage.ledger import STORAGE_ERRORS

if TYPE_CHECKING:
    from monitord.sessions.core import Core

UNSWEPT = "job_turn"  # Starts the name of a turn's job, which has no `sweep`. Its folder alone then tells.
NOTIFIER = "notify"  # Starts the key of a job that tells a person. On a full disk it goes before the others.
# How long output gets to arrive after the exit: since the last of it, and in all. A filter's backlog has an end,
# unlike what a server prints, so it gets longer.
_LATE_OUTPUT, _BACKLOG = (1.0, 5.0), (5.0, 60.0)
_START_POLL = 0.25
_DELETED = "its files in the state folder were deleted"


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    name: str = msgspec.field(default_factory=lambda: new_id("job"))  # Of its folder, and in its processes.
    boot: str = msgspec.field(default_factory=boot_id)
    session_id: str | None = None
    source: str | None = None  # The monitor or message under which its output is logged, if it is.
    deadline: float | None = None  # In awake time.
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
    cause: str | None = None  # Why it was lost, if that is known. It completes "… because".
    swept: tuple[str, ...] = ()  # What it had left in the background, and monitord ended.
    survivors: tuple[str, ...] = ()  # What monitord could not end.
    output_cut: bool = False  # Its exit status is known, but its last output may have been lost.

    @property
    def signal(self) -> str | None:
        return signal_name(self.status)

    @property
    def summary(self) -> str:
        """Completes "The command …"."""
        if self.reason == "lost":
            why = f" because {self.cause}" if self.cause else ", as in a reboot"
            return f"was lost{why}, so its exit code is unknown"
        if self.reason:
            return "reached its timeout and was killed" if self.reason == "timeout" else "was stopped"
        cut = ", and its last output may be missing" * self.output_cut
        if self.signal:
            return f"was killed by {self.signal} (exit code {self.status}){cut}"
        return f"exited with code {self.status}{cut}"


class NeverRan(OSError):
    """The wrapper died before it started the command."""

    def __init__(self, failure: str | None = None) -> None:
        """`failure` is what the spawner said: an errno, and its text."""
        number, _, problem = (failure or f"{errno.EAGAIN} ").partition(" ")
        guess = "it died at once; is the disk or the process table full?"
        super().__init__(int(number), f"a command's shell could not be started ({problem or guess})")

    def __str__(self) -> str:
        return str(self.strerror)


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

    @property
    def priority(self) -> Priority:
        return Priority.NOTICE if self.key.startswith(f"{NOTIFIER} ") else Priority.WORK

    def attach(self) -> bool:
        """Pick up the command. False if it never ran."""
        self.child = self.child or Child.attach(self.folder, self._never_ran)
        return self.child is not None

    def _never_ran(self) -> None:
        if self.progress.launched:
            self._note(launched=False, stdout=Mark(), stderr=Mark())

    def may_launch(self) -> bool:
        """Whether the command is wanted and surely never ran. A power cut may wipe the signs that it did."""
        if self.attach() or self.progress.reason or self.progress.launched:
            return False
        return self.plan.boot == boot_id() and not self.core.copies.holds(self.plan.session_id)

    def launch(self, command: Command) -> None:
        """Start the command. An OSError means that it did not run."""
        disk = self.core.ledger.disk
        disk.leave_room(self.priority)
        insist = partial(disk.insist, priority=self.priority)
        on_prepared = partial(self._note, launched=True)
        try:
            self.child = Child.start(self.folder, command, self.core.jobs.spawner, insist, on_prepared)
        except BaseException:
            self._never_ran()
            raise

    async def started(self) -> int | None:
        """The command's pid, or None if its wrapper died or its folder was deleted first."""
        child = self.child
        assert child
        while child.running and not child.pid and (not child.wrapper or child.is_whole()):
            await child.changed(_START_POLL)  # On macOS, a wrapper that dies rings no bell.
            await self.core.persist(child.refresh)
        with suppress(*STORAGE_ERRORS):
            self._tell_of_unmet_limits(child.remarks.get("unmet"))
        return child.pid

    def _tell_of_unmet_limits(self, unmet: str | None) -> None:
        if unmet:
            text = (
                f"A command could not be given its caller's limits ({unmet}), because the daemon was started under"
                " tighter ones. Run `monitord daemon restart` in a shell that has the limits you want."
            )
            self.core.notices.add(
                self.plan.session_id, "limits", text, once=f"limits {unmet}", again_after=DAY
            )

    def check_ran(self) -> None:
        """Once `started` has returned: raise NeverRan if it is so, and let the next try launch the command."""
        if (child := self.child) and not child.wrapper and not self.progress.reason:
            self.child, self._drained = None, False
            self._never_ran()
            child.release()
            child.remove()
            raise NeverRan(child.remarks.get("failed"))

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

    def patrol(self) -> None:
        """Look after the command, in case someone has stopped its wrapper or deleted its folder."""
        if child := self.child:
            child.nudge()
            if not os.path.exists(f"{self.folder}/status"):
                self.files_deleted()

    def files_deleted(self) -> None:
        """End the command, as its result can no longer be known."""
        if not self.progress.reason:
            self._note(reason="lost", cause=_DELETED)
            self.interrupt()

    def postpone(self, seconds: float) -> None:
        """Move its deadline."""
        if self.plan.deadline is not None:
            plan, ledger = replace(self.plan, deadline=self.plan.deadline + seconds), self.core.ledger
            with ledger.transaction(sync=False):
                ledger.execute("UPDATE jobs SET plan = ? WHERE key = ?", msgspec.json.encode(plan), self.key)
                ledger.after_commit(lambda: setattr(self, "plan", plan), first=True)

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
            self.core.spawn(self._end_and_release, give_up=lambda _: self.core.jobs.gone(self))

    async def _end_and_release(self) -> None:
        while self._following:
            await anyio.sleep(0.05)
        if self.attach() and self.child:
            self.child.refresh()
            if self.plan.sweep or self.child.status is None:
                await self.started()
                await self._end_tree(self.child)
            self._release(self.child)
        else:
            await self._end_without_folder()
        self.core.jobs.gone(self)

    async def _end_without_folder(self) -> bool:
        """End a command whose folder has been deleted. Returns whether there was one."""
        if not self.progress.launched or self.plan.boot != boot_id():
            return False
        wrapper = await anyio.to_thread.run_sync(tree.find_wrapper, self.plan.name)
        await tree.end(wrapper, self.plan.name, self.plan.grace)
        tree.kill_wrapper(wrapper, self.plan.name)
        return True

    async def _end_tree(self, child: Child) -> tuple[str, ...]:
        """Returns what lives on."""
        if survivors := tree.describe(await child.end_tree(self.plan.grace)):
            text = (
                f"monitord could not end all that {self.plan.source or 'a command'} started. Still running:"
                f" {', '.join(survivors)}. Another user's processes need that user, as in `sudo kill PID`."
            )
            with suppress(*STORAGE_ERRORS):
                self.core.notices.add(
                    self.plan.session_id, "survivors", text, once=f"survivors {self.plan.name}"
                )
        return survivors

    def _release(self, child: Child) -> None:
        self.child = None
        child.release()
        try:
            child.remove()
        except OSError:
            self.core.spawn(self.core.persist, child.remove, give_up=lambda _: None)

    async def follow(
        self, reader: Reader = log_and_take, on_output: Callable[[], object] | None = None
    ) -> Ending:
        """Wait for the command's end, and give `reader` each block of its output on the way.

        `on_output` is called before any new bytes are read, whole lines or not. Cancelling this leaves the
        command running.
        """
        await self.core.persist(self.attach)
        if not (child := self.child):
            deleted = await self._end_without_folder()
            return self._ending(None, unseen=True)._replace(cause=_DELETED if deleted else None)
        # A wrapper keeps the FIFOs until a daemon has drained them, so without it their content has gone.
        cut = (
            child.found_ended
            and child.status is not None
            and not tree.is_wrapper(child.wrapper or 0, child.name)
        )
        outputs = [Output(self, stream, spool) for stream, spool in child.spools.items()]
        self._following, self._drained = True, False
        try:
            async with anyio.create_task_group() as readers:
                for output in outputs:
                    readers.start_soon(output.pump, reader, on_output)
                survivors = await self._await_end(child)
                for output in outputs:
                    output.seal()
            self._drained = True
        finally:
            self._following = False
        self.check_ran()
        ending = self._ending(child.status, child.found_ended)._replace(survivors=survivors, output_cut=cut)
        if cut and self.plan.source:
            await self.core.persist(self._tell_of_cut_output, ending)
        return ending

    def log_dropped(self, stream: str) -> None:
        """Mark in the log that the rest of this stream is missing."""
        if (source := self.plan.source) and not self.finished:
            names = {"monitorId" if source.startswith("mon_") else "messageId": source}
            self.core.logs.emit(self.plan.session_id, "log.dropped", **names, stream=stream)

    def _tell_of_cut_output(self, ending: Ending) -> None:
        text = f"The command of {self.plan.source} {ending.summary}: monitord was cut off before it could read that."
        with self.core.ledger.transaction():
            if self.core.notices.add(self.plan.session_id, "log.dropped", text, once=f"cut {self.plan.name}"):
                for stream in STREAMS:
                    self.log_dropped(stream)

    def _ending(self, status: int | None, unseen: bool) -> Ending:
        progress = self.progress
        stdout, stderr = (mark.tail.decode(errors="replace") for mark in (progress.stdout, progress.stderr))
        reason = progress.reason or ("lost" if status is None else None)
        unseen = unseen and reason == "lost"
        return Ending(status, reason, stdout, stderr, progress.memo, unseen, progress.cause, progress.swept)

    async def _await_end(self, child: Child) -> tuple[str, ...]:
        """Returns what lives on, of that which was to be ended."""
        await self.started()
        deadline: float | None = -1.0
        while deadline != self.plan.deadline:  # It may be postponed meanwhile.
            with self.core.timer.move_on_at(deadline := self.plan.deadline, awake=True) as self._waiting:
                if not self.progress.reason:
                    await self._await_exit(child)
        await self.core.persist(child.refresh)
        if not self.progress.reason:
            if child.running:
                self._note(reason="timeout")
            elif (
                child.status != 0 and not child.is_whole()
            ):  # The shell may have failed for want of those files.
                self.files_deleted()
            elif child.status is not None:
                await self._await_late_output(child)
            elif child.wrapper and not child.found_ended:
                self._note(cause="the shell that watched it was killed")
        ends_all = self.plan.sweep or self.progress.reason or child.status is None
        survivors = await self._end_tree(child) if ends_all else ()
        with anyio.move_on_after(0 if survivors else 5):
            await self._await_exit(child)
        return survivors

    def _note(self, **facts: object) -> None:
        """Store these if that can be done. A full disk must not keep a command alive."""
        self.progress = replace(self.progress, **facts)
        with suppress(*STORAGE_ERRORS):
            self.save(self.progress)

    async def _await_late_output(self, child: Child) -> None:
        """A filter such as `exec > >(tee log)` still has lines to pass on when the command itself has ended."""
        spools, pause, arrived = child.spools.values(), 0.001, -1
        ended_at = heard_at = anyio.current_time()
        with anyio.CancelScope() as self._waiting:
            while any(spool.writers for spool in spools) and (pids := await child.members()):
                now = anyio.current_time()
                if arrived != (arrived := sum(spool.end + spool.waiting() for spool in spools)):
                    heard_at = now
                quiet, in_all = _BACKLOG if tree.are_draining(pids) else _LATE_OUTPUT
                if now >= min(heard_at + quiet, ended_at + in_all):
                    break
                await anyio.sleep(pause := min(pause * 2, 0.1))
        if self.plan.sweep and not self.progress.swept and (left := tree.describe(await child.members())):
            self._note(swept=left)

    async def _await_exit(self, child: Child) -> None:
        while child.running:
            await child.changed()
            await self.core.persist(child.refresh)
