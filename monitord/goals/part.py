"""Carries out the rules: stores each goal, runs its evaluations, queues its turns and ends it."""

from collections.abc import Iterable, Mapping
from functools import partial
from math import inf
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from monitord.clock import DAY, iso
from monitord.errors import Invalid, MonitordError, Refused
from monitord.goals import evaluators, evidence, model, rules, wording
from monitord.goals.model import Goal
from monitord.goals.rules import Broken, Ending, Situation, Verdict
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Outcome, Session, Wait, dump, new_id
from monitord.sessions.operations import check_command, check_text
from monitord.sessions.part import Part
from monitord.sessions.turn import Turn
from monitord.storage.errors import describe, is_transient
from monitord.text import one_line

MAX_CONDITION = 16 << 10
_MISSED_AFTER = 5.0  # A daemon that sees an expiry this late was asleep or stopped.
_LAST_LOOK = 30.0


class _LastLook(NamedTuple):
    """An expiry passed while nothing watched, so the goal may have been met in time. It is given a moment to show."""

    until: float
    checked: bool = False  # A check has been started since the expiry.


class Goals(Part):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        core.ledger.migrate("goals", model.MIGRATIONS)
        core.views.define("goals", model.VIEW)
        self._evaluations: dict[str, anyio.CancelScope | None] = {}  # By goal id. None until its task runs.
        self._last_looks: dict[str, _LastLook] = {}

    def start(self) -> None:
        self._started_at = self.core.awake.now()

    def apis(self) -> Iterable[object]:
        from monitord.goals.api import GoalApi

        return (GoalApi(self),)

    def find(self, session_id: str) -> Goal | None:
        return Goal.find(self.core.ledger, session_id)

    def ending_of(self, goal_id: str) -> tuple[Ending, str | None] | None:
        """Why a goal ended, and its `lastReason`. None while it is active."""
        row = self.core.ledger.one("SELECT reason, last_reason FROM goal_endings WHERE goal_id = ?", goal_id)
        return (row["reason"], row["last_reason"]) if row else None

    def set(
        self,
        session: Session,
        condition: str,
        *,
        check: str | None = None,
        evaluator: str | None = None,
        max_turns: int | None = None,
        expires_at: float | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        no_sandbox: bool = False,
    ) -> Goal:
        """Give the session a goal, in place of any that it has. `cwd` and `env` are the check's.

        `timeout` takes the place of `expires_at`, and counts awake time.
        """
        core, now = self.core, self.core.clock.now()
        check_text(condition, "--condition", MAX_CONDITION)
        check = None if check is None else check_command(check, "--check")
        if expires_at is not None and expires_at <= now:
            raise Invalid(f"--expires-at {iso(expires_at)} has passed.", "Give a time in the future.")
        self._check_evaluator(core.sessions.check_open(session), check, evaluator)
        goal = Goal(
            id=new_id("goal"),
            session_id=session.id,
            condition=condition,
            check=check,
            evaluator=evaluator,
            cwd=cwd or session.cwd,
            created_at=now,
            progress=rules.begin(
                polled=bool(check or evaluator),
                max_turns=max_turns or rules.MAX_TURNS,
                expires_at=core.awake.now() + timeout if timeout else expires_at or now + rules.LIFETIME,
                expires_awake=bool(timeout),
                now=core.awake.now(),
            ),
            no_sandbox=no_sandbox,
        )
        if confinement := evaluators.confinement(core, goal):
            confinement.check()
        with core.ledger.transaction():
            if old := self.find(session.id):
                self._end(old, "cleared", replacedBy=goal.id)
            core.environments.remember(goal.id, session.id, env if check else None)
            core.logs.emit(session.id, "goal.set", **self._fields(goal))
            self._save(goal)
            core.changed(session.id)
        return goal

    def _check_evaluator(self, session: Session, check: str | None, evaluator: str | None) -> None:
        if evaluator is not None and check:
            raise Invalid("A goal has either --check or --evaluator, not both.")
        if evaluator is not None and evaluator not in self.core.evaluators:
            known = ", ".join(self.core.evaluators) or "none"
            raise Refused(
                f"This daemon has no evaluator {evaluator[:80]!r}.", f"`open_host` was given: {known}."
            )
        if not (check or evaluator or evaluators.can_judge(self.core, session)):
            raise Refused(
                f"Nothing can judge this goal: session {session.id} has no agent, and no `judge` is configured.",
                f'Give --check CMD, or set judge = "CMD" in {self.core.paths.config}.',
            )

    def clear(self, session_id: str) -> Goal | None:
        """End the session's goal, and return it, if there is one."""
        if goal := self.find(session_id):
            self._end(goal, "cleared")
        return goal

    def closing(self, session: Session) -> None:
        self.clear(session.id)

    def turn_ended(self, turn: Turn, outcome: Outcome) -> None:
        # With any other status the message is queued again, and its turn is still to come.
        if outcome.status in ("done", "failed") and (goal := self.find(turn.session_id)):
            own = turn.message_id is not None and turn.message.source == goal.id
            failed = outcome.status == "failed" or bool(outcome.denied)
            goal.progress = rules.turn_ended(goal.progress, turn.id, own=own, failed=failed)
            if own and failed:
                goal.turn_error = outcome.error or one_line(f"it was denied {', '.join(outcome.denied)}", 400)
            self._save(goal)

    def waiting_on(self, session_id: str) -> Iterable[Wait]:
        if goal := self.find(session_id):
            step, at = self.next_step(goal)
            yield Wait("goal", goal.id, f"{one_line(goal.condition, 100)}: {step}", at)

    def next_step(self, goal: Goal) -> tuple[str, float | None]:
        """What happens next, and when, if that is known."""
        core, session = self.core, self._situation(goal)
        progress, action = rules.advance(
            goal.progress, session, core.awake.now()
        )  # `changed` may not have run yet.
        waits = core.copies.holds(goal.session_id) or (
            progress.step == "evaluating" and goal.id not in core.jobs.known
        )
        if waits and (reason := evaluators.hold_reason(core, goal)):
            return f"the {goal.kind} is held, because {reason}", None
        progress = goal.progress if action == "queue_turn" else progress
        due = core.awake.to_wall(rules.next_due(progress, session))
        step = wording.next_step(replace(goal, progress=progress), in_turn=session.in_turn)
        return step, due if due < goal.expiry(core.awake) else None

    def _overdue(self, goal: Goal) -> float:
        """How long ago the goal expired. It is negative until then."""
        clock = self.core.awake if goal.progress.expires_awake else self.core.clock
        return clock.now() - goal.progress.expires_at

    def _situation(self, goal: Goal) -> Situation:
        core, session_id = self.core, goal.session_id
        others = (wait for part in core.parts if part is not self for wait in part.waiting_on(session_id))
        monitors = {wait.bounded for wait in others if wait.kind == "monitor"}
        return Situation(
            in_turn=core.turns.running(session_id) is not None,
            queued=core.sessions.get(session_id).queued > 0,
            timed_monitor=True in monitors,
            persistent_monitor=False in monitors,
            expired=self._overdue(goal) >= 0,
        )

    def changed(self, session_id: str) -> None:
        core = self.core
        if core.jobs.closing or not (goal := self.find(session_id)) or core.copies.holds(session_id):
            return
        try:
            self._advance(goal)
        except Exception as error:
            if is_transient(error):
                raise
            if not isinstance(error, MonitordError):
                core.report(error)
            cause = error.cause if isinstance(error, MonitordError) else describe(error)
            self._give_up(session_id, goal.id, cause)

    def _advance(self, goal: Goal) -> None:
        core, session_id, before = self.core, goal.session_id, goal.progress
        session, now = self._situation(goal), core.awake.now()
        goal.progress, action = rules.advance(before, session, now)
        due, look_again = rules.next_due(goal.progress, session), partial(self.changed, session_id)
        if action == "expired" and (until := self._take_last_look(goal, now)):
            due = until
        elif action == "evaluate":
            self._begin_evaluation(goal, now)
            due = rules.next_due(goal.progress, session)
        elif action == "queue_turn":
            with core.ledger.transaction():
                core.queue.add(
                    core.sessions.get(session_id),
                    "goal",
                    wording.message(goal, self._sandbox_note(goal)),
                    source=goal.id,
                    conversation_id=(last := core.turns.last(session_id)) and last[0].conversation_id,
                )
                self._save(goal)
        elif action:
            return self._end(goal, action)
        elif goal.progress != before:
            self._save(goal)
        if goal.progress.step == "evaluating" and goal.id not in self._evaluations:
            self._evaluations[goal.id] = None
            core.spawn(
                self._evaluate, session_id, goal.id, give_up=partial(self._give_up, session_id, goal.id)
            )
        if due < inf:
            core.timer.set(goal.id, due, look_again, awake=True)
        else:
            core.timer.cancel(goal.id)
        if not session.expired:
            core.timer.set((goal.id, "expiry"), before.expires_at, look_again, awake=before.expires_awake)

    def _take_last_look(self, goal: Goal, now: float) -> float | None:
        """Let a command that was under way finish, and then run a check once. Returns until when, or None if not."""
        core = self.core
        if not (look := self._last_looks.get(goal.id)):
            if self._overdue(goal) < min(now - self._started_at, _MISSED_AFTER):
                return None
            look = self._last_looks[goal.id] = _LastLook(now + _LAST_LOOK)
        if now >= look.until:
            return None
        if goal.progress.step == "evaluating":
            return look.until if goal.check or goal.id in core.jobs.known else None
        if look.checked or not goal.check:
            return None
        goal.progress = replace(goal.progress, step="evaluating", subject=None)
        self._save(goal)
        self._last_looks[goal.id] = look._replace(checked=True)
        return look.until

    def _give_up(self, session_id: str, goal_id: str, cause: str) -> None:
        """End a goal whose work keeps failing with an error that will not pass."""
        if (goal := self.find(session_id)) and goal.id == goal_id:
            goal.error = cause
            self._end(goal, "error", cause)
        self._evaluations.pop(goal_id, None)

    def _sandbox_note(self, goal: Goal) -> str | None:
        return confinement.note() if (confinement := evaluators.confinement(self.core, goal)) else None

    def _begin_evaluation(self, goal: Goal, now: float) -> None:
        goal.evidence = None if goal.check else evidence.gather(self.core, goal)
        if goal.evidence and goal.kind == "judge" and evidence.digest(goal.evidence) == goal.judged:
            goal.progress, goal.evidence, goal.error = rules.act_on_last(goal.progress, now), None, None
        self._save(goal)

    async def _evaluate(self, session_id: str, goal_id: str) -> None:
        with anyio.CancelScope() as scope:
            if (goal := self.find(session_id)) and goal.id == goal_id:
                self._evaluations[goal_id] = scope
                result, shown = await evaluators.evaluate(self.core, goal)
                await self.core.persist(self._record, session_id, goal_id, result, shown)
        self._evaluations.pop(goal_id, None)

    def _record(self, session_id: str, goal_id: str, result: Verdict | Broken, shown: Json) -> None:
        core, now = self.core, self.core.awake.now()
        if not (goal := self.find(session_id)) or goal.id != goal_id:
            return
        if self._overdue(goal) >= 0 and not (isinstance(result, Verdict) and result.verdict == "met"):
            goal.progress = replace(goal.progress, step="ask_again")  # For a last look, if it gets one.
            with core.ledger.transaction():
                core.jobs.finish(goal.id)
                self._save(goal)
                return core.changed(session_id)
        turn_id = goal.progress.subject
        goal.progress, ending = rules.evaluated(goal.progress, result, now)
        with core.ledger.transaction():
            core.jobs.finish(goal.id)
            if isinstance(result, Broken):
                goal.error = result.reason
                core.notices.add(
                    *(session_id, "goal.broken", wording.broken(goal, self._sandbox_note(goal))),
                    once=f"broken {goal.id} {goal.progress.turns_evaluated}",
                    again_after=DAY,
                    goalId=goal.id,
                )
            else:
                goal.error = None
                goal.judged = evidence.digest(goal.evidence) if goal.evidence else None
                self._log_verdict(goal, turn_id, result, shown)
            goal.evidence = None
            self._save(goal)
            core.changed(session_id)
            if ending:
                self._end(goal, ending)

    def _log_verdict(self, goal: Goal, turn_id: str | None, result: Verdict, shown: Json) -> None:
        core = self.core
        message_id = turn_id and core.ledger.value(
            "SELECT message_id FROM turns WHERE session_id = ? AND id = ? ORDER BY seq DESC LIMIT 1",
            goal.session_id,
            turn_id,
        )
        fields = {
            "goalId": goal.id,
            "verdict": result.verdict,
            "reason": result.reason,
            "by": goal.kind,
            "turnId": turn_id,
            "messageId": message_id,
            "turnsEvaluated": goal.progress.turns_evaluated,
            "evidence": shown,
        }
        poll = result.verdict == "pending" and goal.progress.polled and not turn_id
        core.ledger.execute(
            f"{'REPLACE' if poll else 'INSERT'} INTO verdicts VALUES (NULL, ?, ?, ?, ?, ?)",
            *(goal.session_id, goal.id, turn_id, poll, dump({"at": iso(core.clock.now()), **fields})),
        )
        core.logs.emit(goal.session_id, "goal.evaluated", **fields)

    def _save(self, goal: Goal) -> None:
        with self.core.ledger.transaction(sync=False):
            goal.save(self.core.ledger, self.core.awake)
            self.core.views.touch("goals", goal.session_id)

    def _end(self, goal: Goal, reason: Ending, cause: str | None = None, **fields: object) -> None:
        core, session_id = self.core, goal.session_id

        def let_go() -> None:
            core.timer.cancel(goal.id)
            core.timer.cancel((goal.id, "expiry"))
            self._last_looks.pop(goal.id, None)
            if scope := self._evaluations.get(goal.id):
                scope.cancel()

        with core.ledger.transaction():
            core.ledger.execute("DELETE FROM goals WHERE session_id = ?", session_id)
            ending = goal.id, session_id, reason, cause or goal.last_reason
            core.ledger.execute("INSERT INTO goal_endings VALUES (?, ?, ?, ?)", *ending)
            core.ledger.after_commit(let_go, first=True)
            core.jobs.finish(goal.id)
            core.environments.forget(goal.id)
            core.logs.emit(session_id, "goal.ended", reason=reason, **self._fields(goal), **fields)
            if reason != "cleared":
                text = wording.ended(goal, reason, goal.expiry(core.awake), cause)
                core.notices.add(session_id, "goal.ended", text, goalId=goal.id, reason=reason)
                # A turn that was held up, as by the brake, would tell the agent to work on a goal that is over.
                for row in core.ledger.all(
                    "SELECT id FROM messages WHERE source = ? AND state = 'queued'", goal.id
                ):
                    if message := core.queue.find(row["id"]):
                        core.queue.remove(message, "goal ended")
            core.views.touch("goals", session_id)
            core.changed(session_id)

    def _fields(self, goal: Goal) -> Json:
        shown = goal.shown(self.core.awake)
        return {"goalId": shown.pop("id"), **shown}
