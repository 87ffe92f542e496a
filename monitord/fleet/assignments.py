"""The pool jobs that this host has taken. Each is one session, which closes when nothing is pending in it."""

import signal
from collections.abc import Iterable
from contextlib import suppress

import anyio
import msgspec

from monitord.clock import DAY, HOUR
from monitord.errors import Invalid, MonitordError, NotFound
from monitord.fleet.lease import Lease
from monitord.fleet.leases import Leases
from monitord.fleet.model import Assignment, Submission
from monitord.fleet.settings import Profile, Settings
from monitord.fleet.tables import free_id
from monitord.process import tree
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Message, Session, Wait
from monitord.sessions.operations import check_text
from monitord.sessions.queue import MAX_MESSAGE
from monitord.sessions.runners import CallableRunner
from monitord.sessions.store import RunnerParams, Setup
from monitord.storage.ledger import STORAGE_ERRORS

_LOOK_EVERY = 1.0
_POSTPONE_AHEAD = 5.0


class Assignments:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._ended = anyio.Event()
        # By session, so that other sessions' changes cost no query.
        self._active = {
            it.session: it.id for it in self.all() if it.session and it.state in ("running", "held")
        }
        self._leases = Leases(core.paths, {job_id: session for session, job_id in self._active.items()})
        self._suspended: dict[
            str, float
        ] = {}  # By job: the awake time up to which its timeouts are postponed.

    def all(self) -> list[Assignment]:
        rows = self._core.ledger.all("SELECT * FROM fleet_assignments ORDER BY rowid")
        return [
            Assignment(id=id, session=session, state=state, error=error) for id, session, state, error in rows
        ]

    async def ended(self) -> list[Assignment]:
        while not (found := [it for it in self.all() if it.state in ("done", "failed")]):
            await self._ended.wait()
        return found

    def _setup(self, name: str, profile: Profile, caller: Caller) -> Setup:
        options = msgspec.structs.asdict(profile)
        params = RunnerParams(agent_arg=options.pop("agent_args"), **options)
        try:
            if not profile.cwd.startswith(("/", "~/")):
                raise Invalid("Its cwd must start with / or ~/.")
            if (setup := self._core.sessions.setup(params, caller)).runner == "pull":
                raise Invalid("It needs agent or exec.")
        except MonitordError as error:
            fix = f"Mend [fleet.profiles.{name}] in {self._core.paths.config}."
            raise Invalid(f"The profile {name} cannot be used: {error.cause}", fix) from None
        return setup

    def _profiles(self) -> dict[str, Profile]:
        return self._core.config.section("fleet", Settings).named_profiles

    def check_profiles(self, caller: Caller) -> None:
        for name, profile in self._profiles().items():
            self._setup(name, profile, caller)

    def usable_profiles(self, caller: Caller) -> list[str]:
        """A host that offered a broken profile would take all of its jobs, and fail them."""
        usable = []
        try:
            profiles = self._profiles()
        except Invalid as error:
            self._complain(error)
            return []
        for name, profile in profiles.items():
            try:
                self._setup(name, profile, caller)
                usable.append(name)
            except Invalid as error:
                self._complain(error)
        return sorted(usable)

    def _complain(self, error: Invalid) -> None:
        text = f"{error.cause} {error.fix or ''} Until then its fleet jobs are left to other hosts."
        self._core.notices.add(None, "fleet.profile", text, once=text, again_after=DAY)

    def start(self, job: Submission, attempt: int, lease: Lease | None, caller: Caller) -> None:
        core = self._core
        if core.ledger.one("SELECT 1 FROM fleet_assignments WHERE id = ?", job.key):
            return
        try:
            with core.ledger.transaction():
                session = self._new_session(job, attempt, caller)
                core.ledger.execute(
                    "INSERT INTO fleet_assignments VALUES (?, ?, 'running', NULL)", job.key, session.id
                )
                lease = lease or Lease.starting_now(core.config.section("fleet", Settings).timeout)
                self._leases.add(job.key, session.id, lease)
                core.ledger.after_commit(lambda: self._active.update({session.id: job.key}), first=True)
                core.ledger.after_commit(self.watch, first=True)
        except MonitordError as error:
            with core.ledger.transaction():
                core.ledger.execute(
                    "INSERT INTO fleet_assignments VALUES (?, NULL, 'failed', ?)", job.key, error.cause
                )
                core.ledger.after_commit(self._ring)

    def _new_session(self, job: Submission, attempt: int, caller: Caller) -> Session:
        core = self._core
        if not (profile := self._profiles().get(job.profile)):
            raise NotFound(f"The host has no profile {job.profile}.")
        setup = self._setup(job.profile, profile, caller)
        sender = f"{job.host or '?'}/{job.submitter or ''}"
        automatic = job.brake or job.submitter or core.sessions.is_automatic(caller)
        group = (job.brake or f"fleet {sender}") if automatic else None
        session = core.sessions.create(setup, id=free_id(core, job.key), env=caller.env, brake_group=group)
        if session.id != job.key:  # This host has had the job before, and could not go on with it.
            attempt = max(attempt, 2)
        core.queue.add(
            session,
            "send" if automatic else "user",
            check_text(job.text, "The message", MAX_MESSAGE),
            source=sender if automatic else None,
            conversation_id=job.conversation,
            data={"fleetJob": job.key, "attempt": attempt},
        )
        core.sessions.close_when_idle(session.id)
        return session

    def hold_all(self) -> None:
        """After a reboot other hosts may have these jobs, so they start no turn until the worker has asked."""
        if self._active:
            with suppress(*STORAGE_ERRORS):
                self._look()  # At once, or a turn that was suspended while no daemon ran would time out first.
            with suppress(*STORAGE_ERRORS), self._core.ledger.transaction():
                for session_id, job_id in self._active.items():
                    self._switch(job_id, session_id, "held", "open", "paused")

    def watch(self) -> None:
        self._core.timer.set(self, 0, self._look)

    def _look(self) -> None:
        """Do what the guard cannot: keep it running, start no turn without a lease, and tell a person."""
        core, leases = self._core, self._leases
        for job_id in leases.jobs.keys() - self._active.values():  # Its start was rolled back.
            leases.drop(job_id)
        if self._active:
            core.timer.after(self, _LOOK_EVERY, self._look)
        if left := [job.lease.left for job in leases.jobs.values() if job.lease.left]:
            # By the wall clock, so that after a sleep this comes before any wake that fell due meanwhile.
            core.timer.set(leases, core.clock.now() + max(min(left), 0.01), self._look)
        leases.enforce()
        for session_id, job_id in list(self._active.items()):
            if not leases.jobs[job_id].lease.left:
                self._suspend(job_id, core.sessions.get(session_id))

    def _suspend(self, job_id: str, session: Session) -> None:
        core = self._core
        if isinstance(core.runners.get(session.runner), CallableRunner) and core.turns.running(session.id):
            self._drop(job_id, "this host is cut off from the fleet, and a Python runner cannot be suspended")
            return
        if session.state == "open":
            with core.ledger.transaction():
                self._switch(job_id, session.id, "held", "open", "paused")
        if job_id not in self._suspended:
            text = (
                f"Fleet job {job_id} is suspended, because this host's worker is not running or cannot reach the"
                " database, and another host may be given the job. It goes on if it is still this host's when the"
                " worker is back. See `monitord fleet status`."
            )
            core.notices.add(
                session.id,
                "fleet.job.suspended",
                text,
                once=f"suspended {job_id}",
                again_after=HOUR,
                jobId=job_id,
            )
            self._suspended[job_id] = core.awake.now() - self._leases.jobs[job_id].lease.lapsed_for
        if (behind := core.awake.now() - self._suspended[job_id]) >= 0:
            for session_id in self._leases.jobs[job_id].sessions:
                core.jobs.postpone(session_id, behind + _POSTPONE_AHEAD)
            self._suspended[job_id] += behind + _POSTPONE_AHEAD

    def confirm(self, job_ids: list[str], lease: Lease, caller: Caller) -> None:
        """These jobs are still this host's."""
        core = self._core
        with suppress(OSError):  # The lease then lapses, and the jobs wait for room.
            self._leases.renew(job_ids, lease)
        for job in self.all():
            if job.session in self._active and job.id in job_ids and self._leases.jobs[job.id].lease.left:
                self._suspended.pop(job.id, None)
                if job.session and job.state == "held":
                    with core.ledger.transaction():
                        core.environments.update(
                            job.session, job.session, caller.env
                        )  # A reboot has lost it.
                        self._switch(job.id, job.session, "running", "paused", "open")
                        core.ledger.execute(
                            "UPDATE fleet_assignments SET state = 'running' WHERE id = ?", job.id
                        )

    def _switch(self, job_id: str, session_id: str, state: str, was: str, becomes: str) -> None:
        if (session := self._core.sessions.find(session_id)) and session.state == was:
            self._core.sessions.update(session_id, state=becomes)
            self._core.ledger.execute("UPDATE fleet_assignments SET state = ? WHERE id = ?", state, job_id)

    async def release(self, job_id: str) -> None:
        """Forget a job. If it still runs here, it is another host's now, or was cancelled."""
        core, job = self._core, self._leases.jobs.get(job_id)
        if job and not job.lease.left:
            from monitord.fleet.guard import suspend

            # A process has to run to handle SIGTERM, and another host may be doing the same work by now.
            tree.send(await suspend(core.paths.home, job.sessions), signal.SIGKILL)
        self._drop(job_id, "it was cancelled or another host has taken it")
        for session_id in job.sessions if job else ():  # Its slot is free only once its turns have ended.
            while (turn := core.turns.running(session_id)) and turn.message_id:
                await core.next_change(session_id)

    def disown_all(self) -> None:
        for job_id in list(self._active.values()):
            self._drop(job_id, None)

    def _drop(self, job_id: str, why: str | None) -> None:
        core = self._core
        own = next((session_id for session_id, it in self._active.items() if it == job_id), None)
        with core.ledger.transaction():
            core.ledger.execute("DELETE FROM fleet_assignments WHERE id = ?", job_id)
            if own:
                for session in filter(None, map(core.sessions.find, self._leases.jobs[job_id].sessions)):
                    core.sessions.close(session)
                    core.turns.interrupt(session.id)
                core.ledger.after_commit(lambda: self._forget(own), first=True)
            if own and why:
                text = f"Fleet job {job_id} was stopped here, because {why}."
                core.notices.add(own, "fleet.job.stopped", text, jobId=job_id)

    def closing(self, session: Session) -> None:
        core = self._core
        if session.id in self._active and not core.turns.running(session.id):
            early = session.queued or outlook.waiting_on(core, session)
            self._end(
                session.id, "its session was closed with work pending" if early else self._error(session.id)
            )

    def changed(self, session_id: str) -> None:
        """A session that was closed during a turn, as by that turn itself, is judged when the turn has ended."""
        core = self._core
        if self._active and (session := core.sessions.find(session_id)) and session.created_by:
            self._leases.include(session_id, session.created_by)
        if (
            session_id in self._active
            and core.sessions.get(session_id).state == "closed"
            and not core.turns.running(session_id)
        ):
            with core.ledger.transaction():
                self._end(session_id, self._error(session_id))

    def _error(self, session_id: str) -> str | None:
        if not (last := self._core.turns.last(session_id)):
            return "its message was removed"
        return None if last[1].status == "done" else last[1].error or "its last turn failed"

    def _end(self, session_id: str, error: str | None) -> None:
        ledger = self._core.ledger
        ledger.execute(
            "UPDATE fleet_assignments SET state = ?, error = ? WHERE id = ? AND state IN ('running', 'held')",
            *("failed" if error else "done", error, self._active[session_id]),
        )
        ledger.after_commit(lambda: self._forget(session_id), first=True)
        ledger.after_commit(self._ring)

    def _forget(self, session_id: str) -> None:
        if job_id := self._active.pop(session_id, None):
            self._leases.drop(job_id)
            self._suspended.pop(job_id, None)
            self.watch()

    def _ring(self) -> None:
        self._ended.set()
        self._ended = anyio.Event()

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        """Only while there is work to hold back: a job that ended while no daemon ran needs nobody's leave."""
        core, job_id = self._core, self._active.get(session_id)
        if (
            job_id
            and core.sessions.get(session_id).queued
            and core.ledger.one("SELECT 1 FROM fleet_assignments WHERE id = ? AND state = 'held'", job_id)
        ):
            yield Wait("fleet", job_id, "paused until the worker confirms that the job is still this host's")


def prompt_note(message: Message) -> str | None:
    if not (job := message.data.get("fleetJob")):
        return None
    note = f"This is the fleet job {job}. Its session closes when nothing is pending in it."
    if (attempt := message.data["attempt"]) > 1:
        note += (
            f" This is a {'second' if attempt == 2 else 'third'} attempt: the host that had the job stopped"
            " answering, and may have done part of the work. Check what is already done before you do it again."
        )
    return note
