"""The turn loop: which message is next, when it may go, and what becomes of it.

The rules:

- A session has one turn at a time, for the queued message that is due first.
- A message that must be tried again keeps its place, so those behind it wait and order holds.
- While the brake is on, only `user` messages count as queued.
- A turn is in the ledger before its runner hears of it. A daemon that finds one there gives it to the runner
  again, marked as resumed.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio
import msgspec

from monitord.clock import DAY, HOUR, MINUTE, iso, iso_or_none, span
from monitord.sessions import prompts
from monitord.sessions.model import Message, Outcome, Session, dump, new_id
from monitord.sessions.turn import NotStarted, Turn

if TYPE_CHECKING:
    from monitord.sessions.core import Core

_LATE = 1.0
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 15 * MINUTE


class Next(NamedTuple):
    message: Message | None
    at: float  # When to look again. The message may go then.
    braked_until: float | None = None


class Turns:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._driven: dict[str, anyio.CancelScope | None] = {}  # With the scope of a wait for the runner.
        self._running: dict[str, anyio.CancelScope] = {}
        self._slots = anyio.Semaphore(core.config.last.max_running_turns, fast_acquire=True)

    def running(self, session_id: str) -> Turn | None:
        row = self._core.ledger.one(
            "SELECT * FROM turns WHERE session_id = ? AND status = 'running'", session_id
        )
        return Turn(self._core, row) if row else None

    def conversation(self, session_id: str | None) -> str | None:
        """The conversation of the session's turn, if one is under way."""
        turn = self.running(session_id) if session_id else None
        return turn.conversation_id if turn else None

    def last(self, session_id: str) -> tuple[Turn, Outcome] | None:
        """The latest turn that got to do something, and has ended."""
        row = self._core.ledger.one(
            "SELECT * FROM turns WHERE session_id = ? AND status NOT IN ('running', 'retry') ORDER BY seq DESC LIMIT 1",
            session_id,
        )
        return (Turn(self._core, row), msgspec.json.decode(row["outcome"], type=Outcome)) if row else None

    def braked_until(self, brake_group: str, max_turns_per_hour: int) -> float | None:
        """By the wall clock."""
        awake = self._core.awake
        started = max_turns_per_hour and self._core.ledger.value(
            "SELECT started_awake FROM turns WHERE brake_group = ? AND started_awake > ?"
            " ORDER BY started_awake DESC LIMIT 1 OFFSET ?",
            *(brake_group, awake.now() - HOUR, max_turns_per_hour - 1),
        )
        return awake.to_wall(started + HOUR) if started else None

    def next(self, session: Session) -> Next | None:
        queue = self._core.queue
        if not session.queued or not (first := queue.first(session.id, 1)):
            return None
        message: Message | None = first[0]
        until = None
        if first[0].origin != "user" and first[0].run_at <= self._core.clock.now():
            until = self.braked_until(session.brake_group, session.max_turns_per_hour)
        if until:
            message = queue.first_from_a_person(session.id)
        if message is None:
            return Next(None, until or 0, until)
        # A clock that was set back must not hold what was due when it was queued.
        due = message.run_at if message.run_at > message.created_at else 0
        return Next(message, max(due, message.retry_at or 0), until)

    def due(self, session: Session) -> Message | None:
        """The message whose turn may start now. If there is none yet, the session is looked at again in time."""
        core = self._core
        if core.jobs.closing or session.state != "open" or not (upcoming := self.next(session)):
            return None
        look_again = partial(core.changed, session.id)
        if upcoming.braked_until:
            core.notices.add(
                session.id,
                "brake",
                f"Session {session.id} has had {session.max_turns_per_hour} automatic turns within an hour, so the"
                f" brake holds its automatic messages until {iso(upcoming.braked_until)}. If it is in a loop,"
                f" stop it with `monitord sessions pause {session.id}`.",
                once=f"brake {session.brake_group}",
                again_after=DAY,
            )
            # The brake lifts by awake time, wherever the wall clock goes meanwhile.
            lifts_at = upcoming.braked_until - core.awake.skew + 0.001
            core.timer.set(("brake", session.id), lifts_at, look_again, awake=True)
        if upcoming.at <= core.clock.now():
            return None if self.running(session.id) or self._is_held(session) else upcoming.message
        core.timer.set(("due", session.id), upcoming.at, look_again)
        return None

    def _is_held(self, session: Session) -> bool:
        runner = self._core.runners.get(session.runner)
        return bool(runner and self._core.holds.reason(session.id, runner.script(session)))

    def _lost_variables(self, session: Session) -> str | None:
        runner = self._core.runners.get(session.runner)
        owner = runner.env_owner(session) if runner else None
        return owner and self._core.holds.prompt_note(session.id, owner)

    def consider(self, session_id: str) -> None:
        if not (session := self._core.sessions.find(session_id)):
            return
        if session_id in self._driven:
            if (waiting := self._driven[session_id]) and not self.due(session):
                waiting.cancel()
            return
        turn = self.running(session_id)
        if (turn.message_id if turn else self.due(session)) and session.runner != "pull":
            self._driven[session_id] = None
            self._core.spawn(self._drive, session_id, give_up=partial(self._give_up, session_id))

    def _give_up(self, session_id: str, cause: str) -> None:
        """Fail the message whose turn cannot be started or ended, so that those behind it get theirs."""
        core = self._core
        self._driven.pop(session_id, None)
        outcome = Outcome("failed", error=f"monitord could not run it ({cause})", details={"reason": "error"})
        if turn := self.running(session_id):
            self.end(turn, outcome)
        elif (session := core.sessions.find(session_id)) and (message := self.due(session)):
            with core.ledger.transaction():
                self._settle_message(session, message, outcome)

    async def _drive(self, session_id: str) -> None:
        core = self._core
        while session := core.sessions.find(session_id):
            if (turn := self.running(session_id)) and turn.message_id:
                await self._carry_out(turn)
            elif turn or not self.due(session):
                break
            else:
                await self._start_when_ready(session)
            await anyio.sleep(0)
        del self._driven[session_id]

    async def _start_when_ready(self, session: Session) -> None:
        core = self._core
        runner = core.runners.get(session.runner)
        with anyio.CancelScope() as self._driven[session.id]:
            if runner:
                await runner.ready(session)
        waited, self._driven[session.id] = self._driven[session.id], None
        if waited and not waited.cancel_called:
            async with self._slots:
                if (current := core.sessions.find(session.id)) and (message := self.due(current)):
                    await self._carry_out(self.begin(current, message))

    def begin(self, session: Session, message: Message | None = None) -> Turn:
        """Start a turn for `message`, or record that a person has started one. None may be under way."""
        core, now = self._core, self._core.clock.now()
        automatic = message is not None and message.origin != "user"
        with core.ledger.transaction():
            facts: dict[str, object] = {}
            if message:
                notes = [
                    self._lost_variables(session),
                    *(part.prompt_note(session, message) for part in core.parts),
                ]
                # A wake for a past time is not late. A slot is queued only when it comes, however late.
                asked_at = message.created_at if message.origin == "wake" else 0
                late_by = now - max(message.run_at, asked_at)
                missed = message.created_at < message.run_at < core.started_at
                late = message.origin in ("wake", "schedule") and (late_by > _LATE or missed)
                again = bool(message.data.get("interrupted"))
                prompt = prompts.compose(
                    message, now - message.run_at if late else None, again, filter(None, notes)
                )
                facts = {"prompt": prompt, "late": late, "redelivered": again}
                core.queue.update(message, state="running", retry_at=None)
            core.ledger.execute(
                "INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 'running', NULL, NULL, ?)",
                *(new_id("trn"), session.id, message and message.id),
                message.conversation_id if message else new_id("conv"),
                *(session.brake_group if automatic else None, now, dump(facts), core.awake.now()),
            )
            turn = self.running(session.id)
            assert turn
            core.logs.emit(
                session.id,
                "turn.started",
                messageId=turn.message_id,
                turnId=turn.id,
                origin=message.origin if message else "user",
                conversationId=turn.conversation_id,
                **(facts if message else {"typed": True}),
            )
            core.changed(session.id)
        turn.resumed = False
        return turn

    async def _carry_out(self, turn: Turn) -> None:
        core, session = self._core, turn.session
        outcome = Outcome("failed", error="it was stopped", details={"reason": "stopped"})

        def time_out() -> None:
            nonlocal outcome
            if turn.job:  # That has the same deadline, and ends in good order.
                core.timer.after(turn.id, MINUTE, time_out)
            else:
                limit = span(session.turn_timeout)
                outcome = Outcome(
                    "failed", error=f"it reached its timeout of {limit}", details={"reason": "timeout"}
                )
                scope.cancel()

        core.timer.set(turn.id, turn.deadline, time_out, awake=True)
        try:
            with anyio.CancelScope() as scope:
                self._running[session.id] = scope
                outcome = await self._ask_runner(session, turn)
        finally:
            del self._running[session.id]
            core.timer.cancel(turn.id)
        await core.persist(self.end, turn, outcome)

    async def _ask_runner(self, session: Session, turn: Turn) -> Outcome:
        if not (runner := self._core.runners.get(session.runner)):
            error = f"this daemon has no runner {session.runner!r}"
            return Outcome("interrupted" if turn.resumed else "retry", error=error)
        try:
            return await runner.run(turn)
        except NotStarted as error:
            return Outcome("retry", error=str(error))
        except Exception as error:
            if self._core.report(error):
                raise
            return Outcome("failed", error=f"its runner raised {error!r}")

    def interrupt(self, session_id: str) -> None:
        """End the turn that monitord is running for this session, if there is one."""
        if (turn := self.running(session_id)) and turn.job:
            turn.job.stop("stopped")
        elif scope := self._running.get(session_id):
            scope.cancel()

    def end(self, turn: Turn, outcome: Outcome) -> None:
        core = self._core
        # Without a command there is nothing on disk to contradict, and after a power cut it counts as interrupted.
        with core.ledger.transaction(sync=turn.job is not None):
            core.jobs.finish(turn.id)
            if turn.message_id:
                outcome = self._settle_message(turn.session, turn.message, outcome)
            core.ledger.execute(
                "UPDATE turns SET status = ?1, ended_at = ?2, outcome = ?3, notes = json_remove(notes, '$.prompt'),"
                " brake_group = CASE ?1 WHEN 'retry' THEN NULL ELSE brake_group END WHERE seq = ?4",
                *(outcome.status, core.clock.now(), dump(outcome), turn.seq),
            )
            fields = {
                "status": outcome.status,
                "reply": outcome.reply,
                "error": outcome.error,
                **outcome.details,
            }
            if outcome.status == "retry":
                fields["retryAt"] = iso_or_none(outcome.retry_at)
            if outcome.denied:
                fields["denied"] = outcome.denied
            core.logs.emit(turn.session_id, "turn.ended", messageId=turn.message_id, turnId=turn.id, **fields)
            for part in core.parts:
                part.turn_ended(turn, outcome)
            core.changed(turn.session_id)

    def _settle_message(self, session: Session, message: Message, outcome: Outcome) -> Outcome:
        """Returns the outcome as it finally stands: a retry or a second delivery may have run out."""
        core, now = self._core, self._core.clock.now()
        subject = f"The turn for message {message.id} of session {session.id}"
        since, is_open = message.failing_since or now, session.state != "closed"
        if outcome.status == "done":
            core.queue.update(message, state="done", error=None)
            return outcome
        if outcome.status == "interrupted" and is_open and not message.data.get("interrupted"):
            core.queue.update(message, state="queued", data={**message.data, "interrupted": True})
            return outcome
        if outcome.status == "retry" and is_open and now - since < DAY:
            retry_at = now + min(_FIRST_RETRY * 2 ** min(message.attempts, 20), _LONGEST_RETRY)
            if outcome.retry_at and outcome.retry_at > now:
                retry_at = min(outcome.retry_at, since + DAY)
            attempts = message.attempts + 1
            core.queue.update(
                message,
                state="queued",
                attempts=attempts,
                failing_since=since,
                retry_at=retry_at,
                error=outcome.error,
            )
            if attempts == 1:
                text = f"{subject} could not run: {outcome.error}. Retries start at {iso(retry_at)}, for 24 hours."
                core.notices.add(session.id, "turn.retrying", text, messageId=message.id)
            return msgspec.structs.replace(outcome, retry_at=retry_at)
        core.queue.update(message, state="failed", error=outcome.error)
        if is_open or outcome.details.get("reason") != "stopped":
            fix = f" To run it again: `monitord sessions queue retry {session.id} {message.id}`."
            if not is_open or session.closes_when_idle or message.data.get("lastOfSession"):
                fix = ""
            core.notices.add(
                session.id, "turn.failed", f"{subject} failed: {outcome.error}.{fix}", messageId=message.id
            )
        return msgspec.structs.replace(outcome, status="failed")
