"""The scheduler in a daemon: one timer for the earliest schedule, and the tasks that run `--if`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import anyio
from msgspec.structs import replace

from monitord.errors import MonitordError
from monitord.goals import verdicts
from monitord.process.launch import Command
from monitord.scheduler.api import ScheduleApi, summary
from monitord.scheduler.firing import Firings, Problem
from monitord.scheduler.model import Aim, Schedule, Spec
from monitord.scheduler.requests import cron_when
from monitord.scheduler.store import Store
from monitord.scheduler.tools import ScheduleTools
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Json, Message, Session, Wait, dump
from monitord.sessions.part import Part
from monitord.sessions.targets import Standing
from monitord.storage.errors import describe, is_transient
from monitord.text import plural

_BATCH = 16  # Schedules per commit, and between two turns of the loop.
_CHECKS_AT_ONCE = 32
_WAITS_SHOWN = 10
_HAS_WAITING = "json_extract(progress, '$.waiting') IS NOT NULL"


class Scheduler(Part):
    def __init__(self, core: Core, *, works: bool) -> None:
        super().__init__(core)
        self.works = works  # Without the `workers` surface, schedules are kept but none fires.
        self.store = Store(core)
        self.firings = Firings(core, self.store)
        self.check_ended = anyio.Event()
        self._checks: dict[str, anyio.CancelScope] = {}
        self._check_slots = anyio.Semaphore(_CHECKS_AT_ONCE)
        api = ScheduleApi(self)
        self._apis = (api, ScheduleTools(api))

    def apis(self) -> Iterable[object]:
        return self._apis

    def start(self) -> None:
        self._pause_if_copied()
        self.core.targets.listen(self)
        # What they waited for may have ended while no scheduler was there to hear of it.
        # That is a write, which on a full disk must not fail the start.
        self.core.timer.set((self, "start"), 0, lambda: self._look_at(_HAS_WAITING))
        self._arm()

    def _pause_if_copied(self) -> None:
        """The original fires these schedules, or has done so since a backup was made."""
        core = self.core
        with core.ledger.transaction():
            if core.holds.is_new_copy("scheduler") and (names := self.names(None)):
                self._pause_all(names, "copied", "the state folder is a copy")
                text = (
                    f"The state folder is a copy, so {plural(len(names), 'schedule')} will not fire here."
                    " To let one go on: `monitord schedule resume NAME`."
                )
                core.notices.add(None, "schedule.paused", text, deliver=False, reason="copied")

    def stop(self) -> None:
        self.works = False
        self.core.targets.listen(None)
        self.core.timer.cancel(self)
        for scope in self._checks.values():
            scope.cancel()

    @contextmanager
    def changing(self, *schedules: Schedule) -> Iterator[None]:
        """A transaction that ends by saving the schedules' progress and acting on it."""
        core = self.core
        with core.ledger.transaction():
            yield
            for schedule in schedules:
                self._save(schedule)
            for session_id in {schedule.session_id for schedule in schedules}:
                if session_id:
                    core.changed(session_id)
            core.ledger.after_commit(self._arm)

    def _save(self, schedule: Schedule) -> None:
        self.store.save(schedule)
        if schedule.progress.checking and self.works:
            self.core.ledger.after_commit(lambda: self._start_check(schedule))
        if retry_at := schedule.progress.retry_at:
            look = partial(self._look_at, "id = ?", schedule.id)
            self.core.timer.set((self, schedule.id), retry_at, look, awake=True)

    def _arm(self) -> None:
        if self.works and (earliest := self.store.earliest()) is not None:
            self.core.timer.set(self, earliest, self._tick)
        else:
            self.core.timer.cancel(self)

    def _look_at(self, clause: str, *params: object) -> None:
        """Make these schedules due, so that the next tick sees whether their slots can go on."""
        ledger = self.core.ledger
        if ledger.one(f"SELECT 1 FROM schedules WHERE {clause}", *params):
            with ledger.transaction(sync=False):
                ledger.execute(f"UPDATE schedules SET due_at = 0 WHERE {clause}", *params)
                ledger.after_commit(self._arm)

    def _tick(self) -> None:
        core = self.core
        if core.jobs.closing:
            return
        # Whatever a firing runs begins with a commit that syncs, and that makes this one durable too.
        with core.ledger.transaction(sync=False):
            for schedule in self.store.where(f"due_at <= ? ORDER BY due_at LIMIT {_BATCH}", core.clock.now()):
                self._guarded(schedule, self._fire_due)
        self._arm()

    def _fire_due(self, schedule: Schedule) -> None:
        self.firings.take(schedule)
        self.firings.advance(schedule)
        if schedule.session_id and schedule.state != "active":
            self.core.changed(schedule.session_id)

    def _guarded(self, schedule: Schedule, step: Callable[[Schedule], None]) -> None:
        """A step that fails pauses its own schedule, and holds up no other."""
        try:
            with self.core.ledger.transaction():
                step(schedule)
                self._save(schedule)
        except Exception as error:
            if is_transient(error):
                raise
            if not isinstance(error, MonitordError):
                self.core.report(error)
            cause = error.cause if isinstance(error, MonitordError) else describe(error)
            self._halt(self.store.get(schedule.name), cause)

    def _halt(self, schedule: Schedule, cause: str) -> None:
        fix = f"Mend that, then: `monitord schedule resume {schedule.name}`."
        with self.changing(schedule):
            self.firings.halt(schedule, Problem("error", f"it could not fire ({cause.rstrip('.')})", fix))

    def _start_check(self, schedule: Schedule) -> None:
        if (key := schedule.progress.checking) and key not in self._checks:
            self._checks[key] = anyio.CancelScope()
            self.core.spawn(self._check, schedule.id, key, give_up=partial(self._give_up, schedule.id, key))

    def _checking(self, schedule_id: int, key: str) -> Schedule | None:
        """The schedule, unless it has been paused, changed or removed since that `--if` was started."""
        found = self.store.where("id = ?", schedule_id)
        return found[0] if found and found[0].progress.checking == key and self.works else None

    async def _check(self, schedule_id: int, key: str) -> None:
        core = self.core
        with anyio.CancelScope() as self._checks[key]:
            async with self._check_slots:
                ending = (
                    await self._run_condition(it, key) if (it := self._checking(schedule_id, key)) else None
                )
            if ending and (schedule := self._checking(schedule_id, key)):
                with core.ledger.transaction():
                    self._guarded(schedule, lambda it: self.firings.checked(it, ending))
                    if schedule.session_id:
                        core.changed(schedule.session_id)
                self._arm()
        self._check_over(key)

    async def _run_condition(self, schedule: Schedule, key: str) -> Ending:
        commands, job = self.firings.commands, self.core.jobs.known.get(key)
        # The slot may have waited for its turn across a reboot. Then it starts over, as if that had taken its command.
        if (not job or job.may_launch()) and (
            self.firings.problem(schedule) or commands.hold_reason(schedule)
        ):
            return Ending(None, "lost", "", "", {}, unseen=True)

        def command() -> Command:
            return commands.condition(schedule, self.firings.setup(schedule))

        return await self.core.jobs.run(key, command, timeout=verdicts.TIMEOUT, tail=1024)

    def _give_up(self, schedule_id: int, key: str, cause: str) -> None:
        if schedule := self._checking(schedule_id, key):
            self._halt(schedule, cause)
        self._check_over(key)

    def _check_over(self, key: str) -> None:
        del self._checks[key]
        self.check_ended.set()
        self.check_ended = anyio.Event()

    def remove(self, schedule: Schedule) -> None:
        with self.changing(schedule):
            self.firings.drop_check(schedule)
            self.firings.commands.forget_variables(schedule)
            self.store.delete(schedule)

    def changed(self, session_id: str) -> None:
        ledger = self.core.ledger
        if not ledger.one("SELECT 1 FROM sessions WHERE id = ? AND state = 'closed'", session_id):
            return
        self._look_at("held_by = ?", session_id)
        found = self.store.where("owner = ?1 OR session_id = ?1", session_id)
        if active := [schedule for schedule in found if schedule.state == "active"]:
            with self.changing(*active):
                self.firings.halt_disallowed(active)

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        clause = f"session_id = ? AND (due_at IS NOT NULL OR {_HAS_WAITING})"
        for schedule in self.store.where(f"{clause} ORDER BY due_at LIMIT {_WAITS_SHOWN}", session_id):
            when = schedule.spec.when
            yield Wait("schedule", schedule.name, when.meaning, schedule.next_at, bounded=when.once)

    def prompt_note(self, session: Session, message: Message) -> str | None:
        if message.origin == "schedule":
            return f"This comes from the schedule {message.source}."
        return None

    def work_finished(self, work_id: str) -> None:
        self._look_at("held_by = ?", work_id)

    def standing_changed(self, kind: str, standing: Standing | None) -> None:
        # Not at once: the caller may be in a transaction, or the daemon may be starting on a full disk.
        self.core.timer.set((self, kind), 0, lambda: self._keep_standing(kind, standing))

    def _keep_standing(self, kind: str, standing: Standing | None) -> None:
        if self.core.targets.listener is not self:  # It has been stopped since.
            return
        now = self.core.clock.now()
        kept = next(
            iter(self.store.where("kind = ? AND json_extract(spec, '$.setting') IS NOT NULL", kind)), None
        )
        if not standing:
            if kept:
                self.remove(kept)
            return
        try:
            when, aim = cron_when(standing.cron, standing.timezone, now), Aim(kind, standing.ref)
            if not kept:
                name = standing.name
                while self.store.find(name):  # A person's schedule has that name already.
                    name += "_"
                spec = Spec(when, aim, now, setting=standing.setting)
                with self.core.ledger.transaction():
                    self.store.insert(name, spec, when.timing.next_after(now))
                self._arm()
            elif (when, aim) != (kept.spec.when, kept.spec.aim):
                with self.changing(kept):
                    if when != kept.spec.when:
                        self.firings.retime(kept, when.timing.next_after(now))
                    kept.spec = replace(kept.spec, when=when, aim=aim)
                    self.store.save_spec(kept)
        except MonitordError as error:
            self.core.notices.add(None, "config", f"{standing.setting}: {error.cause} {error.fix or ''}")

    def listed(self) -> list[Json]:
        return [summary(it) for page in self.store.pages("1") for it in page]

    def names(self, kinds: list[str] | None, paused: str | None = None) -> list[str]:
        of_kinds = "1" if kinds is None else f"kind IN ({', '.join('?' * len(kinds))})"
        state = f"json_extract(progress, '$.paused') IS ? AND (? OR due_at IS NOT NULL OR {_HAS_WAITING})"
        query = f"SELECT name FROM schedules WHERE {of_kinds} AND {state} ORDER BY name"
        return [row[0] for row in self.core.ledger.all(query, *kinds or (), paused, bool(paused))]

    def suspend(self, names: list[str], module: str) -> None:
        self._pause_all(names, f"{module}_disabled", f"the {module} module was disabled")

    def _pause_all(self, names: list[str], reason: str, because: str) -> None:
        """All in one commit, so those with no slot in hand, which may be very many, are not loaded."""
        named = "name IN (SELECT value FROM json_each(?))"
        busy = self.store.where(f"{named} AND {_HAS_WAITING}", dump(names))
        with self.changing(*busy):
            paused = self.core.ledger.all(
                "UPDATE schedules SET due_at = NULL, progress = json_set(progress, '$.paused', ?,"
                f" '$.paused_because', ?) WHERE {named} RETURNING session_id",
                *(reason, because, dump(names)),
            )
            for session_id in {row[0] for row in paused if row[0]}:
                self.core.changed(session_id)
            for schedule in busy:
                self.firings.pause(schedule, reason, because)

    def restore(self, names: list[str]) -> list[str]:
        # Since they were listed, some may have been removed, resumed or paused by a person.
        found = [
            it
            for it in map(self.store.find, names)
            if it and (it.progress.paused or "").endswith("_disabled")
        ]
        schedules = [it for it in found if not self.firings.problem(it)]
        with self.changing(*schedules):
            for schedule in schedules:
                self.firings.resume(schedule)
        return [schedule.name for schedule in schedules]


def create(core: Core, surfaces: frozenset[str]) -> Part:
    return Scheduler(core, works="workers" in surfaces)
