"""The socket methods for schedules."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import anyio
import msgspec
import orjson
from msgspec.structs import replace

from monitord.clock import iso, iso_or_none
from monitord.errors import Invalid, Refused
from monitord.scheduler.model import NEW_SESSION, OPERATORS_PAUSES, Schedule, When
from monitord.scheduler.requests import Change, adopted, cron_when, names_commands, specify
from monitord.scheduler.timing import Slots, in_full, upcoming
from monitord.sessions import outlook
from monitord.sessions.caller import Caller
from monitord.sessions.model import Json, Session, new_id
from monitord.sessions.operations import Named, Params, check_name, check_text, operation

if TYPE_CHECKING:
    from monitord.scheduler.part import Scheduler

_AWAIT_CHECK = 10.0  # How long `run` waits for the verdict of `--if`.

PreviewCount = Annotated[int, msgspec.Meta(ge=1, le=1000)]


class List(Params, frozen=True):
    owner: str | None = None


class Resume(Named, frozen=True):
    adopt: bool = False


class Run(Named, frozen=True):
    key: str | None = None


class Runs(Named, frozen=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=100_000)] = 1000


class Revoke(Params, frozen=True):
    owner: str


class Preview(Params, frozen=True):
    cron: str
    timezone: str = "UTC"
    after: str | None = None
    count: PreviewCount = 5


def _first_slot(when: When, now: float) -> float | None:
    """A single time that has passed is due at once."""
    return max(when.at, now) if when.once else when.timing.next_after(now)


def summary(schedule: Schedule) -> Json:
    spec, when, aim, progress = schedule.spec, schedule.spec.when, schedule.spec.aim, schedule.progress
    target: Json = {"kind": aim.kind, aim.kind: aim.ref}
    if aim.kind == NEW_SESSION:
        options = msgspec.to_builtins(aim.options).items()
        target = {
            "kind": aim.kind,
            **{key: it for key, it in options if it not in (None, ()) and key not in ("cwd", "noSandbox")},
        }
    return {
        "name": schedule.name,
        "state": schedule.state,
        "pausedReason": progress.paused,
        "pausedBecause": progress.paused_because,
        "meaning": when.meaning,
        "cron": when.cron,
        "timezone": when.timezone if when.cron else None,
        "every": in_full(when.every) if when.every else None,
        "at": iso(when.at) if when.once else None,
        "nextAt": iso_or_none(schedule.next_at),
        "waitingSlots": progress.waiting.count if progress.waiting else 0,
        "target": target,
        "message": spec.message,
        "cwd": spec.cwd,
        "if": spec.condition,
        "noSandbox": spec.no_sandbox,
        "missed": spec.missed,
        "overlap": spec.overlap,
        "owner": spec.owner,
        "revoked": progress.revoked,
        "setIn": spec.setting,
        "createdAt": iso(spec.created_at),
    }


class ScheduleApi:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.core = scheduler.core
        self.store = scheduler.store
        self.firings = scheduler.firings

    def identify(self, caller: Caller) -> tuple[Caller, Session | None]:
        """The caller's session. This call's environment must not become that of the turns that it schedules."""
        caller = dataclasses.replace(caller, lends_env=False)
        return caller, self.core.sessions.of_caller(caller)

    def _changeable(self, params: Named, own: Session | None) -> Schedule:
        schedule = self.store.get(params.given_name)
        if own and (schedule.spec.owner, schedule.spec.owner_since) != (own.id, own.created_at):
            raise Refused(
                f"Session {own.id} may not change schedule {schedule.name}, which it did not make.",
                "Ask a person to do it.",
            )
        return schedule

    def _check_allowed(self, schedule: Schedule) -> None:
        if problem := self.firings.problem(schedule):
            raise Refused(f"Schedule {schedule.name} cannot fire, because {problem.cause}.", problem.fix)

    def _check_not_operators_pause(self, schedule: Schedule, caller: Caller) -> None:
        if schedule.progress.paused in OPERATORS_PAUSES and self.core.sessions.is_automatic(caller):
            raise Refused(
                f"Only the operator may run or resume schedule {schedule.name}: {schedule.progress.paused_because}.",
                "Ask a person.",
            )

    def _take_commands(self, schedule: Schedule, caller: Caller) -> None:
        """Keep the caller's variables for them, and refuse those that cannot be confined."""
        operator = not self.core.sessions.is_automatic(caller)
        self.firings.commands.take_variables(schedule, caller.env, operator=operator)
        for confinement in () if self.firings.problem(schedule) else self.firings.confinements(schedule):
            confinement.check()

    def _check_not_standing(self, schedule: Schedule) -> None:
        if setting := schedule.spec.setting:
            raise Refused(f"Schedule {schedule.name} comes from {setting}.", "Change it there, or pause it.")

    def _shown(self, schedule: Schedule, caller: Caller) -> Json:
        core, problem, warnings = self.core, self.firings.problem(schedule), []
        confinements = [] if problem else self.firings.confinements(schedule)
        if schedule.state == "active":
            session = core.sessions.find(schedule.session_id) if schedule.session_id else None
            warnings = outlook.warnings(core, session, caller)
            if problem:
                warnings.append(f"It will pause at its next slot, because {problem.cause}. {problem.fix}")
            elif setup := self.firings.setup(schedule):
                lost = outlook.unattended_warnings(core, setup.runner, schedule.spec.env, caller)
                warnings += lost if schedule.spec.maker else [f"After a reboot: {it}" for it in lost]
            warnings += dict.fromkeys(it for confinement in confinements for it in confinement.warnings())
            if not self.scheduler.works:
                warnings.append("Nothing fires in this host. Add `workers` to the scheduler's surfaces.")
        return {
            **summary(schedule),
            "next": [iso(slot) for slot in upcoming(schedule.spec.when.timing, schedule.next_at, 3)],
            "heldBy": schedule.held_by,
            "sandbox": next(filter(None, (confinement.to_json() for confinement in confinements)), None),
            "lastRun": next(iter(self.store.runs(schedule, 1)), None),
            "warnings": warnings,
        }

    @operation("schedule.add")
    def add(self, params: Change, caller: Caller) -> Json:
        caller, own = self.identify(caller)
        name = check_name(params.named.given_name, "schedule")
        spec = specify(self.core, params, None, caller, own and self.core.sessions.check_open(own))
        with self.core.ledger.transaction():
            schedule = self.store.insert(name, spec, _first_slot(spec.when, spec.created_at))
            with self.scheduler.changing(schedule):
                self._check_allowed(schedule)
                self._take_commands(schedule, caller)
        return self._shown(schedule, caller)

    @operation("schedule.update")
    def update(self, params: Change, caller: Caller) -> Json:
        caller, own = self.identify(caller)
        schedule = self._changeable(params.named, own)
        self._check_not_standing(schedule)
        if params == Change(name=params.name, id=params.id):
            raise Invalid("There is nothing to change.", "Give an option of `schedule add`, such as --cron.")
        if own and (problem := self.firings.grant_problem(schedule)):
            raise Refused(
                f"Schedule {schedule.name} cannot be changed, because {problem.cause}.", problem.fix
            )
        old, new = schedule.spec, specify(self.core, params, schedule.spec, caller, own)
        with self.scheduler.changing(schedule):
            if schedule.session_id:
                self.core.changed(schedule.session_id)
            if new.when != old.when:
                if self.scheduler.works:
                    self.firings.take(schedule)
                self.firings.retime(schedule, _first_slot(new.when, self.core.clock.now()))
            if new.aim != old.aim and new.aim.setup and (work := schedule.progress.work):
                schedule.progress.work = replace(work, outdated=True)
            if (new.condition, new.cwd, new.no_sandbox) != (old.condition, old.cwd, old.no_sandbox):
                self.firings.drop_check(schedule)
            schedule.spec = new
            self.store.save_spec(schedule)
            if names_commands(params):
                self._take_commands(schedule, caller)
            if self.scheduler.works:
                self.firings.advance(schedule)
        return self._shown(schedule, caller)

    @operation("schedule.list")
    async def list_schedules(self, params: List, caller: Caller) -> orjson.Fragment:
        owner = None if params.owner is None else self._owner(params.owner, caller)
        pieces = []  # Encoded as they come: as Python objects, they would take ten times the memory.
        for page in self.store.pages("owner = ?", owner) if owner else self.store.pages():
            pieces.append(orjson.dumps([summary(schedule) for schedule in page])[1:-1])
            await anyio.sleep(0)
        return orjson.Fragment(b"[%b]" % b",".join(pieces))

    def _owner(self, name: str, caller: Caller) -> str:
        """A pruned session may still be named as the owner of schedules."""
        if self.store.where("owner = ? LIMIT 1", name):
            return name
        return self.core.sessions.named(name, self.identify(caller)[0]).id

    @operation("schedule.show")
    def show(self, params: Named, caller: Caller) -> Json:
        return self._shown(self.store.get(params.given_name), caller)

    @operation("schedule.runs")
    def runs(self, params: Runs, caller: Caller) -> list[Json]:
        return self.store.runs(self.store.get(params.given_name), params.limit)

    @operation("schedule.pause")
    def pause(self, params: Named, caller: Caller) -> Json:
        caller, own = self.identify(caller)
        schedule = self._changeable(params, own)
        if schedule.state == "done":
            raise Refused(f"Schedule {schedule.name} has no firing left to pause.")
        automatic = self.core.sessions.is_automatic(caller)
        if (
            schedule.state == "active" or not automatic
        ):  # An automatic caller may undo any pause but the operator's.
            who = (
                f"session {own.id}" if own else "a command that monitord ran" if automatic else "the operator"
            )
            with self.scheduler.changing(schedule):
                self.firings.pause(schedule, "session" if automatic else "operator", f"{who} paused it")
        return self._shown(schedule, caller)

    @operation("schedule.resume")
    def resume(self, params: Resume, caller: Caller) -> Json:
        caller, own = self.identify(caller)
        schedule = self._changeable(params, own)
        self._check_not_operators_pause(schedule, caller)
        automatic = self.core.sessions.is_automatic(caller)
        if automatic and params.adopt:
            raise Refused(f"Only the operator may adopt schedule {schedule.name}.", "Ask a person.")
        with self.scheduler.changing(schedule):
            if params.adopt:
                schedule.spec, schedule.progress.revoked = adopted(schedule.spec, caller), False
                self.store.save_spec(schedule)
                self._take_commands(schedule, caller)
            if not automatic:
                self.firings.commands.restore_variables(schedule, caller.env)
            self._check_allowed(schedule)
            if schedule.progress.paused:
                self.firings.resume(schedule)
        return self._shown(schedule, caller)

    @operation("schedule.remove")
    def remove(self, params: Named, caller: Caller) -> Json:
        schedule = self._changeable(params, self.identify(caller)[1])
        if self.core.targets.get(schedule.spec.aim.kind):
            self._check_not_standing(schedule)
        self.scheduler.remove(schedule)
        return {**summary(schedule), "state": "removed", "nextAt": None}

    @operation("schedule.run")
    async def run(self, params: Run, caller: Caller) -> Json:
        """Add one slot, now. It goes the way of any other, and leaves the next where it is."""
        schedule = self._changeable(params, self.identify(caller)[1])
        self._check_not_operators_pause(schedule, self.identify(caller)[0])
        key = new_id("run") if params.key is None else check_text(params.key, "--key", 512)
        if not self.scheduler.works:
            raise Refused("Nothing fires in this host.", "Add `workers` to the scheduler's surfaces.")
        now = self.core.clock.now()
        with self.scheduler.changing(schedule):
            if self.store.claim_key(schedule, key):
                self._check_allowed(schedule)
                schedule.progress.retry_at = None
                if not self.firings.offer(schedule, Slots(now, now, 1)):
                    self.store.settle_keys(schedule, key)
                self.firings.advance(schedule)
        with anyio.move_on_after(_AWAIT_CHECK):
            while schedule.progress.checking and not self.store.run_of_key(schedule, key):
                await self.scheduler.check_ended.wait()
                schedule = self.store.get(schedule.name)
        run = self.store.run_of_key(schedule, key)
        if params.key is None:
            self.store.forget_key(schedule, key)
        held_by = schedule.held_by or "--if"
        return run or {"schedule": schedule.name, "outcome": "waiting", "slot": iso(now), "heldBy": held_by}

    @operation("schedule.revoke")
    def revoke(self, params: Revoke, caller: Caller) -> list[Json]:
        """Withdraw the grant of every schedule that a session has made."""
        caller, own = self.identify(caller)
        owner = (
            self.core.sessions.controlled(params.owner, caller).id
            if own
            else self._owner(params.owner, caller)
        )
        schedules = self.store.where("owner = ? ORDER BY name", owner)
        with self.scheduler.changing(*schedules):
            for schedule in schedules:
                schedule.progress.revoked = True
            self.firings.halt_disallowed([schedule for schedule in schedules if schedule.state == "active"])
        return [summary(schedule) for schedule in schedules]

    @operation("schedule.preview")
    async def preview(self, params: Preview, caller: Caller) -> list[str]:
        after = self.core.clock.now() if params.after is None else caller.instant(params.after, "--after")
        timing = cron_when(params.cron, params.timezone, after).timing
        slots: list[str] = []
        while len(slots) < params.count and (slot := timing.next_after(after)) is not None:
            slots.append(iso(after := slot))
            if len(slots) % 10 == 0:
                await anyio.sleep(0)
        return slots
