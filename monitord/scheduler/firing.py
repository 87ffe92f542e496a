"""What becomes of a schedule's slots. Every method runs in its caller's transaction, which then saves.

The rules:

- A slot is *taken* when `next_at` moves past it, and from then on it is either in `waiting` or in exactly one
  record of the history. All of that commits with the work that it starts, so no slot fires twice.
- Waiting slots go on together, as one firing, when the last firing lets them and `--if` agrees.
- The grant and the target are checked when slots come, and again just before they fire.
"""

import os
from math import inf, nextafter
from typing import NamedTuple

from monitord.clock import HOUR, MINUTE, iso, span
from monitord.errors import MonitordError
from monitord.goals.rules import BROKEN
from monitord.goals.verdicts import failure, is_broken
from monitord.scheduler.commands import Commands
from monitord.scheduler.model import SESSION, Schedule, Work
from monitord.scheduler.store import Store
from monitord.scheduler.timing import Slots, take_due
from monitord.sessions.caller import Caller
from monitord.sessions.confinement import Confinement
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Message, new_id
from monitord.sessions.starts import Starts
from monitord.sessions.store import Setup
from monitord.sessions.targets import Firing, MakesSessions
from monitord.text import plural

MISSED_AFTER = MINUTE  # In a daemon that runs, as when a laptop sleeps. With no daemon, any slot is missed.
STUCK_AFTER = 12 * HOUR
_NOTICES_AT_ONCE = 5
_HOLD_POLL = 5.0  # A line in the `env` file ends a hold, and nothing announces that.


class Problem(NamedTuple):
    """Why a schedule may not fire."""

    reason: str
    cause: str
    fix: str


def _text(schedule: Schedule, slots: Slots) -> str:
    text = schedule.spec.message or f"Schedule {schedule.name} is due."
    if slots.count == 1:
        return text
    period = f"from {iso(slots.first)} to {iso(slots.last)}"
    return f"{text}\n\n(This one message stands for {slots.count} slots, {period}.)"


class Firings:
    def __init__(self, core: Core, store: Store) -> None:
        self._core = core
        self._store = store
        self._starts = Starts(core)
        self.commands = Commands(core)

    def grant_problem(self, schedule: Schedule) -> Problem | None:
        spec = schedule.spec
        if spec.owner is None:
            return None
        fix = f"To take it over as the operator: `monitord schedule resume {schedule.name} --adopt`."
        if schedule.progress.revoked:
            return Problem("revoked", f"the grant of session {spec.owner} was revoked", fix)
        owner = self._core.sessions.find(spec.owner)
        # A later session with the id of a pruned one did not grant anything.
        if not owner or owner.state == "closed" or owner.created_at != spec.owner_since:
            return Problem("owner_closed", f"its owner, session {spec.owner}, is closed", fix)
        return None

    def problem(self, schedule: Schedule) -> Problem | None:
        if problem := self.grant_problem(schedule):
            return problem
        if not (cause := self._missing_target(schedule)):
            return None
        fix = f"Mend that, or update the schedule. Then: `monitord schedule resume {schedule.name}`."
        return Problem("target_missing", cause, fix)

    def _missing_target(self, schedule: Schedule) -> str | None:
        core, spec, aim = self._core, schedule.spec, schedule.spec.aim
        if aim.kind == SESSION:
            session = core.sessions.find(aim.ref)
            if not session or session.state == "closed":
                return f"its target, session {aim.ref}, is closed"
        elif aim.setup:
            if aim.setup.runner not in core.runners:
                return f"this daemon has no runner {aim.setup.runner!r}"
        elif not (target := core.targets.get(aim.kind)):
            return f"the module that runs its {aim.kind} is not enabled"
        else:
            try:
                target.resolve(aim.ref)
                if not spec.cwd or os.path.isdir(spec.cwd):
                    self.setup(schedule)
            except MonitordError as error:
                return f"its {aim.kind} cannot be started ({error.cause.rstrip('.')})"
        if spec.cwd and (spec.condition or aim.kind != SESSION) and not os.path.isdir(spec.cwd):
            return f"its directory {spec.cwd} is gone"
        return None

    def setup(self, schedule: Schedule) -> Setup | None:
        """That of the session which a firing makes, if it makes one."""
        spec, target = schedule.spec, self._core.targets.get(schedule.spec.aim.kind)
        if isinstance(target, MakesSessions):
            return target.setup(spec.aim.ref, Caller(self.commands.env(schedule), spec.cwd))
        return spec.aim.setup

    def confinements(self, schedule: Schedule) -> list[Confinement]:
        """One for each of its commands, `--if` first. Call it only if the schedule has no `problem`."""
        scripts = filter(None, [schedule.spec.condition, *self.commands.of_target(schedule.spec)])
        setup = self.setup(schedule)
        return [self.commands.confinement(schedule, script, setup) for script in scripts]

    def take(self, schedule: Schedule) -> None:
        """Take the slots that have come."""
        progress, now = schedule.progress, self._core.clock.now()
        if schedule.next_at is None or schedule.next_at > now:
            return
        timing = schedule.spec.when.timing
        if schedule.spec.missed == "skip":
            until = max(now - MISSED_AFTER, nextafter(min(self._store.opened_at, now), -inf))
            missed, progress.next_at = take_due(timing, progress.next_at, until)
            if missed:
                self._store.record(schedule, missed, "skipped", "missed")
                if schedule.spec.when.once:
                    text = f"was due at {iso(missed.last)}, and will not fire, because it has --missed skip."
                    self._notify(schedule, "schedule.missed", text)
        slots, progress.next_at = take_due(timing, progress.next_at, now)
        if slots:
            self.offer(schedule, slots)

    def offer(self, schedule: Schedule, slots: Slots) -> bool:
        """Let the slots wait for `advance`. False if they overlap the last firing, and are skipped."""
        progress, work = schedule.progress, schedule.progress.work
        unfinished = work and self._unfinished(work)
        if work and unfinished and work.kind != SESSION:
            self._notify_if_stuck(schedule, work)
        if schedule.spec.overlap == "skip" and (progress.waiting or unfinished):
            self._store.record(schedule, slots, "skipped", "overlap")
            return False
        progress.waiting = progress.waiting.joined(slots) if progress.waiting else slots
        return True

    def advance(self, schedule: Schedule, *, checked: bool = False) -> None:
        """Move the waiting slots on as far as they can go now."""
        progress, work = schedule.progress, schedule.progress.work
        progress.held_by = None
        if not progress.waiting or progress.checking:
            return
        if problem := self.problem(schedule):
            return self.halt(schedule, problem)
        now = self._core.awake.now()
        if progress.retry_at and progress.retry_at > now:
            return
        progress.retry_at = progress.hold = None
        queued = self._still_queued(schedule)
        # A session's own queue keeps its turns apart. Other work would run side by side.
        if work and not queued and work.kind != SESSION and (unfinished := self._unfinished(work)):
            progress.held_by = unfinished
        elif reason := self.commands.hold_reason(schedule):
            progress.retry_at, progress.hold = now + _HOLD_POLL, f"a lost variable: {reason}"
        elif schedule.spec.condition and not checked:
            if lifts_at := self._braked_until(schedule):
                progress.retry_at, progress.hold = lifts_at, "the brake"
            else:
                progress.checking = new_id("if")
        elif queued:
            slots = Slots(*queued.data["slots"]).joined(progress.waiting)
            data = {**queued.data, "slots": [slots.first, slots.last, slots.count]}
            self._core.queue.update(queued, text=_text(schedule, slots), data=data)
            self._settle(schedule, "folded", "overlap", work=work)
        else:
            progress.work = self._start(schedule, progress.waiting)
            self._settle(schedule, "fired", work=progress.work)

    def _braked_until(self, schedule: Schedule) -> float | None:
        """An `--if` may add or re-arm a schedule and so run again, with no turn for the brake to count."""
        spec = schedule.spec
        if not spec.maker or (schedule.progress.runs and not spec.when.once) or schedule.progress.breaks:
            return None
        return self._starts.claim(self._core.sessions.find(spec.maker), f"schedule {schedule.name}")

    def checked(self, schedule: Schedule, ending: Ending) -> None:
        """Take in the result of `--if`."""
        if ending.unseen:  # A reboot took it, which says nothing against the command.
            self.drop_check(schedule, breaks=schedule.progress.breaks)
            return self.advance(schedule)
        progress, broken, detail = schedule.progress, is_broken(ending), failure(ending).reason
        self.drop_check(schedule, breaks=progress.breaks + 1 if broken else 0)
        if broken:
            progress.retry_at = self._core.awake.now() + BROKEN.after(progress.breaks)
            if progress.breaks == 1:
                text = f"cannot fire, because its --if is broken: {detail}. It is tried again until it works."
                self._notify(schedule, "schedule.broken", text + self._sandbox_note(schedule))
        elif ending.status == 0:
            self.advance(schedule, checked=True)
        else:
            self._settle(
                schedule, "skipped", "condition", detail=detail + self._sandbox_note(schedule, ending)
            )

    def _sandbox_note(self, schedule: Schedule, skipped: Ending | None = None) -> str:
        """Most slots are skipped by a plain "no", so only one that came with a complaint gets the note."""
        if (skipped and not skipped.stderr) or self.problem(schedule):
            return ""
        return f" {note}" if (note := self.confinements(schedule)[0].note()) else ""

    def drop_check(self, schedule: Schedule, breaks: int = 0) -> None:
        progress = schedule.progress
        if progress.checking:
            self._core.jobs.finish(progress.checking)
        progress.checking, progress.retry_at, progress.hold, progress.breaks = None, None, None, breaks

    def pause(self, schedule: Schedule, reason: str, because: str) -> None:
        progress = schedule.progress
        progress.paused, progress.paused_because, progress.held_by = reason, because, None
        self.drop_check(schedule)
        if progress.waiting:
            if schedule.spec.when.once and progress.next_at is None:
                progress.next_at = progress.waiting.first  # Its only slot is kept for `resume`.
                progress.waiting = None
            else:
                self._settle(schedule, "skipped", reason)

    def halt(self, schedule: Schedule, problem: Problem) -> None:
        """Pause a schedule that may not fire, and tell a person."""
        self.pause(schedule, problem.reason, problem.cause)
        text = f"is paused, because {problem.cause}. {problem.fix}"
        self._notify(schedule, "schedule.paused", text, reason=problem.reason)

    def halt_disallowed(self, schedules: list[Schedule]) -> None:
        """`halt` those that may not fire. Past the first few, they share one notice."""
        halted = [(schedule, problem) for schedule in schedules if (problem := self.problem(schedule))]
        for schedule, problem in halted[:_NOTICES_AT_ONCE]:
            self.halt(schedule, problem)
        if rest := halted[_NOTICES_AT_ONCE:]:
            for schedule, problem in rest:
                self.pause(schedule, problem.reason, problem.cause)
            text = f"Also paused: {plural(len(rest), 'more schedule')}. `monitord schedule list` says why."
            self._core.notices.add(None, "schedule.paused", text)

    def resume(self, schedule: Schedule) -> None:
        """The slots of a pause are not made up for, but for a schedule that has only one."""
        if not schedule.spec.when.once:
            self._skip_due(schedule)
        schedule.progress.paused = schedule.progress.paused_because = None

    def retime(self, schedule: Schedule, first: float | None) -> None:
        """Go on from `first`. Call before the timing changes, so that its untaken slots are recorded."""
        self._skip_due(schedule)
        schedule.progress.next_at = first

    def _skip_due(self, schedule: Schedule) -> None:
        progress, timing = schedule.progress, schedule.spec.when.timing
        slots, progress.next_at = take_due(timing, progress.next_at, self._core.clock.now())
        if slots:
            self._store.record(schedule, slots, "skipped", "paused" if progress.paused else "missed")

    def _settle(
        self,
        schedule: Schedule,
        outcome: str,
        reason: str | None = None,
        *,
        work: Work | None = None,
        detail: str | None = None,
    ) -> None:
        slots, schedule.progress.waiting = schedule.progress.waiting, None
        assert slots
        self._store.record(schedule, slots, outcome, reason, work=work, detail=detail)
        self._store.settle_keys(schedule)

    def _start(self, schedule: Schedule, slots: Slots) -> Work:
        core, spec, aim = self._core, schedule.spec, schedule.spec.aim
        brake_group, now = f"schedule {schedule.id}", core.awake.now()
        if aim.kind == SESSION:
            session = core.sessions.get(aim.ref)
        elif aim.setup:
            env = self.commands.env(schedule)
            session = core.sessions.create(aim.setup, created_by=spec.maker, env=env, brake_group=brake_group)
            self.commands.pass_on_losses(schedule, session.id)
            core.sessions.close_when_idle(session.id)
        else:
            target = core.targets.get(aim.kind)
            assert target
            firing = Firing(
                schedule=schedule.name,
                slot=slots.last,
                count=slots.count,
                message=spec.message,
                cwd=spec.cwd,
                owner=spec.maker,
                brake_group=brake_group,
                env=self.commands.env(schedule),
                no_sandbox=spec.no_sandbox,
            )
            started = target.fire(aim.ref, firing)
            if started.session_id:
                self.commands.pass_on_losses(schedule, started.session_id)
            return Work(aim.kind, now, started.session_id, id=started.id)
        message = core.queue.add(
            session,
            "schedule",
            _text(schedule, slots),
            run_at=slots.last,
            source=schedule.name,
            data={"slots": [slots.first, slots.last, slots.count]},
        )
        return Work(aim.kind, now, session.id, message.id)

    def _still_queued(self, schedule: Schedule) -> Message | None:
        """The last firing's message, if its turn has not begun and the schedule still aims there."""
        work = schedule.progress.work
        if not work or work.outdated or work.kind != schedule.spec.aim.kind:
            return None
        if work.kind == SESSION and work.session_id != schedule.session_id:
            return None
        message = self._core.queue.find(work.message_id)
        return message if message and message.state == "queued" else None

    def _unfinished(self, work: Work) -> str | None:
        """The id of what is still going on of that firing, if anything is."""
        core = self._core
        if work.kind == SESSION:
            # Pruning takes the message with the session, so a new session of the same id is not mistaken for it.
            message = core.queue.find(work.message_id)
            return message.id if message and message.state in ("queued", "running") else None
        if work.id and (target := core.targets.get(work.kind)) and target.is_running(work.id):
            return work.id
        # A workflow's session outlasts its run while it has a turn, a wake, a goal or a monitor.
        session = core.sessions.find(work.session_id) if work.session_id else None
        return session.id if session and session.closed_at is None else None

    def _notify_if_stuck(self, schedule: Schedule, work: Work) -> None:
        age, what = self._core.awake.now() - work.started_at, work.id or work.session_id
        if age > STUCK_AFTER:
            text = f"is held up by its last firing, {what}, which is unfinished after {span(age)}."
            if work.session_id:
                text += f" See what it waits on with `monitord sessions show {work.session_id}`."
            self._notify(schedule, "schedule.held", text, once=f"schedule held by {what}")

    def _notify(
        self, schedule: Schedule, kind: str, text: str, once: str | None = None, reason: str | None = None
    ) -> None:
        self._core.notices.add(
            schedule.session_id or schedule.spec.owner,
            kind,
            f"Schedule {schedule.name} {text}",
            once=once,
            schedule=schedule.name,
            reason=reason,
        )
