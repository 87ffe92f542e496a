"""When a goal is evaluated, when it asks for a turn, and when it ends. No I/O.

The rules:

- Each turn that ends is evaluated once, in order, and one evaluation runs at a time.
- Nothing else is evaluated, and no turn is asked for, while a turn runs.
- A goal asks for a turn only when nothing else will start one. If what held it back goes away without a
  turn, it is evaluated again.
- A check that says `pending` is polled for free. A judge that says so is not asked again: a turn has to
  bring it new evidence.
- An evaluator that breaks is retried, and costs nothing.
- `now` and `due` are awake time, so a sleep or a change of the clock neither skips nor stretches a pause.

So a goal always waits for a turn, a message, a monitor, an evaluation or its own `due` time.
"""

from math import inf
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from monitord.clock import DAY, MINUTE

Word = Literal["met", "unmet", "pending"]
Ending = Literal["met", "max_turns", "expired", "cleared", "error"]
Step = Literal[
    "evaluate",  # at `due`, unless something holds the goal back by then
    "ask_again",  # at `due`, whatever else the session waits for
    "evaluating",
    "queue_turn",  # at `due`, unless something holds the goal back by then
    "held",  # until a turn ends, or nothing is left that would start one
]

MAX_TURNS = 20
LIFETIME = 7 * DAY
FIRST_LOOK = 5.0  # Leaves time for the `wake` or `monitor start` that usually follows `goal set`.
SECOND_LOOK = 1.0  # Leaves time to replace the wake or monitor that just went away.
FAILED_TURNS = 3
BACKLOG = (
    100  # Turns that may await their evaluation. It fills only when they outrun a check that is pending.
)


class Backoff(NamedTuple):
    first: float
    longest: float

    def after(self, count: int) -> float:
        """The pause after `count` in a row."""
        return min(self.first * 2.0 ** min(count - 1, 30), self.longest) if count else 0.0


POLL = Backoff(2, MINUTE)
CHECKING_TURN = Backoff(2 * MINUTE, 30 * MINUTE)
BROKEN = Backoff(5, 30 * MINUTE)
FAILED = Backoff(10, MINUTE)


class Verdict(Struct, frozen=True):
    verdict: Word
    reason: str = ""


class Broken(Struct, frozen=True):
    """An evaluator gave no verdict."""

    reason: str


class Progress(Struct, frozen=True):
    """The part of a goal that the rules read and change."""

    polled: bool  # It has a check. Otherwise it has a judge.
    max_turns: int
    expires_at: float
    step: Step
    due: float
    turns_evaluated: int = 0
    last: Verdict | None = None
    unjudged: tuple[str, ...] = ()  # Turns that have ended and await their evaluation.
    subject: str | None = None  # The turn that is being evaluated, until it has its verdict.
    # How many have come in a row:
    pendings: int = 0
    breaks: int = 0
    failed_turns: int = 0
    expires_awake: bool = False  # `expires_at` is the end of a timeout, in awake time, and no time of day.


class Situation(NamedTuple):
    """What else is going on in the session."""

    in_turn: bool = False
    queued: bool = False
    timed_monitor: bool = False  # Only monitors with a trigger count.
    persistent_monitor: bool = False
    expired: bool = False


Action = Literal["evaluate", "queue_turn"] | Ending | None


def begin(
    *, polled: bool, max_turns: int, expires_at: float, now: float, expires_awake: bool = False
) -> Progress:
    return Progress(polled, max_turns, expires_at, "evaluate", now + FIRST_LOOK, expires_awake=expires_awake)


def advance(goal: Progress, session: Situation, now: float) -> tuple[Progress, Action]:
    """What to do now. Call it whenever the goal or its session changes, and at `next_due`."""
    if session.expired:
        return goal, "expired"
    if goal.step == "evaluating":
        return goal, None
    if goal.unjudged:
        first, *rest = goal.unjudged
        return replace(goal, step="evaluating", subject=first, unjudged=tuple(rest)), "evaluate"
    if session.in_turn:
        return goal, None
    if goal.step != "ask_again" and _held(goal, session):
        return replace(goal, step="held"), None
    if goal.step == "held":
        return replace(goal, step="evaluate", due=now + SECOND_LOOK), None
    if now < goal.due:
        return goal, None
    if goal.step == "queue_turn":
        return replace(goal, step="held"), "queue_turn"
    return replace(goal, step="evaluating"), "evaluate"


def _held(goal: Progress, session: Situation) -> bool:
    # A persistent monitor may never match, so it holds back only a goal that has nothing to do but wait.
    waiting = goal.last is not None and goal.last.verdict == "pending"
    return session.queued or session.timed_monitor or (waiting and session.persistent_monitor)


def next_due(goal: Progress, session: Situation) -> float:
    """When `advance` has something to do, if nothing changes and the goal does not expire before."""
    if session.in_turn or goal.step in ("evaluating", "held"):
        return inf
    return goal.due


def turn_ended(goal: Progress, turn_id: str, *, own: bool, failed: bool) -> Progress:
    """Note a turn. It is the goal's `own` if the goal asked for it, and `failed` includes a denial."""
    return replace(
        goal,
        unjudged=(*goal.unjudged, turn_id)[-BACKLOG:],
        failed_turns=goal.failed_turns + own if failed else 0,
        pendings=0 if goal.polled else goal.pendings,
    )


def evaluated(goal: Progress, result: Verdict | Broken, now: float) -> tuple[Progress, Ending | None]:
    """Take in the result of the evaluation in flight."""
    if isinstance(result, Broken):
        breaks = goal.breaks + 1
        goal = replace(goal, breaks=breaks, step="ask_again", due=now + BROKEN.after(breaks))
    else:
        pending = result.verdict == "pending"
        spent = goal.turns_evaluated + (not (pending and goal.polled))
        pendings = goal.pendings + 1 if pending else 0
        goal = act_on_last(
            replace(goal, last=result, subject=None, breaks=0, pendings=pendings, turns_evaluated=spent), now
        )
        if result.verdict == "met":
            return goal, "met"
    if goal.failed_turns >= FAILED_TURNS:
        return goal, "error"
    return goal, "max_turns" if goal.turns_evaluated >= goal.max_turns else None


def act_on_last(goal: Progress, now: float) -> Progress:
    """Plan what the last verdict calls for. It also stands in for asking a judge about the same evidence."""
    if goal.pendings and goal.polled:
        return replace(goal, step="ask_again", due=now + POLL.after(goal.pendings))
    pause = max(CHECKING_TURN.after(goal.pendings), FAILED.after(goal.failed_turns))
    return replace(goal, step="queue_turn", due=now + pause)
