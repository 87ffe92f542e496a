"""The goal's decisions, as tables."""

import pytest
from msgspec.structs import replace

from monitord.goals import rules
from monitord.goals.rules import Broken, Situation, Verdict

NOW = 1000.0
IDLE = Situation()
MET, UNMET, PENDING = Verdict("met"), Verdict("unmet", "red"), Verdict("pending")


def goal(**changes):
    return replace(rules.begin(polled=True, max_turns=20, expires_at=1e9, now=NOW - 5), **changes)


@pytest.mark.parametrize(
    ("before", "session", "step", "action"),
    [
        (goal(), IDLE, "evaluating", "evaluate"),
        (goal(due=NOW + 1), IDLE, "evaluate", None),
        (goal(), Situation(in_turn=True), "evaluate", None),
        (goal(), Situation(queued=True), "held", None),
        (goal(), Situation(timed_monitor=True), "held", None),
        (goal(), Situation(persistent_monitor=True), "evaluating", "evaluate"),
        (goal(step="queue_turn", last=UNMET), IDLE, "held", "queue_turn"),
        (goal(step="queue_turn", last=UNMET), Situation(queued=True), "held", None),
        (goal(step="queue_turn", last=UNMET), Situation(timed_monitor=True), "held", None),
        (goal(step="queue_turn", last=UNMET), Situation(persistent_monitor=True), "held", "queue_turn"),
        (goal(step="queue_turn", last=UNMET), Situation(in_turn=True), "queue_turn", None),
        (goal(step="queue_turn", last=PENDING), Situation(persistent_monitor=True), "held", None),
        (goal(step="held"), Situation(queued=True), "held", None),
        (goal(step="held"), IDLE, "evaluate", None),
        (goal(step="ask_again"), Situation(queued=True, timed_monitor=True), "evaluating", "evaluate"),
        (goal(step="ask_again"), Situation(in_turn=True), "ask_again", None),
        (goal(step="held", unjudged=("a",)), Situation(in_turn=True, queued=True), "evaluating", "evaluate"),
        (goal(step="ask_again", due=NOW + 60, unjudged=("a",)), IDLE, "evaluating", "evaluate"),
        (goal(step="evaluating", unjudged=("a",)), IDLE, "evaluating", None),
        (goal(step="evaluating"), Situation(in_turn=True, expired=True), "evaluating", "expired"),
    ],
)
def test_advance(before, session, step, action):
    after, chosen = rules.advance(before, session, NOW)
    assert (after.step, chosen) == (step, action)
    if action is None:
        assert rules.next_due(after, session) > NOW, "the timer would spin"


@pytest.mark.parametrize(
    ("before", "result", "spent", "ending"),
    [
        (goal(), MET, 1, "met"),
        (goal(), UNMET, 1, None),
        (goal(), PENDING, 0, None),
        (goal(polled=False), PENDING, 1, None),
        (goal(), Broken("exit 127"), 0, None),
        (goal(max_turns=1), MET, 1, "met"),
        (goal(max_turns=1), UNMET, 1, "max_turns"),
        (goal(max_turns=1), PENDING, 0, None),
        (goal(max_turns=1, polled=False), PENDING, 1, "max_turns"),
        (goal(failed_turns=2), UNMET, 1, None),
        (goal(failed_turns=3), UNMET, 1, "error"),
        (goal(failed_turns=3), Broken("exit 127"), 0, "error"),
        (goal(failed_turns=3), MET, 1, "met"),
    ],
)
def test_what_a_result_costs_and_ends(before, result, spent, ending):
    after, ended = rules.evaluated(before, result, NOW)
    assert (after.turns_evaluated, ended) == (spent, ending)


@pytest.mark.parametrize(
    ("polled", "result", "step", "pauses"),
    [
        (True, UNMET, "queue_turn", [0, 0]),
        (True, PENDING, "ask_again", [2, 4, 8, 16, 32, 60, 60]),
        (False, PENDING, "queue_turn", [120, 240, 480, 960, 1800, 1800]),
        (False, Broken("no"), "ask_again", [5, 10, 20, 40, 80, 160, 320, 640, 1280, 1800]),
    ],
)
def test_the_same_result_again_and_again(polled, result, step, pauses):
    state = goal(polled=polled)
    for pause in pauses:
        state, _ = rules.evaluated(state, result, NOW)
        assert (state.step, state.due - NOW) == (step, pause)


def test_a_week_of_polls_does_not_overflow():
    assert rules.POLL.after(10_080) == 60


@pytest.mark.parametrize(("polled", "pause"), [(True, 2), (False, 1800)])
def test_a_turn_resets_polling_but_not_the_spacing_of_checking_turns(polled, pause):
    state = rules.turn_ended(goal(polled=polled, pendings=9), "a", own=True, failed=False)
    assert rules.evaluated(state, PENDING, NOW)[0].due == NOW + pause


@pytest.mark.parametrize(
    ("turns", "in_a_row", "pause"),
    [("F", 1, 10), ("FF", 2, 20), ("FF.", 0, 0), ("fff", 0, 0), ("FfF", 2, 20)],
)
def test_failed_turns(turns, in_a_row, pause):
    """F is a goal turn that failed, f another turn that failed, and a dot one that worked."""
    state = goal()
    for turn in turns:
        state = rules.turn_ended(state, "a", own=turn == "F", failed=turn != ".")
    assert (state.failed_turns, rules.evaluated(state, UNMET, NOW)[0].due - NOW) == (in_a_row, pause)


def test_turns_that_outrun_the_evaluator_are_each_evaluated_in_order():
    state, subjects = goal(), []
    for message in "abc":
        state = rules.turn_ended(state, message, own=False, failed=False)
    while (moved := rules.advance(state, IDLE, NOW))[1] == "evaluate":
        subjects.append(moved[0].subject)
        state, _ = rules.evaluated(moved[0], UNMET, NOW)
    assert (subjects, moved[1]) == (["a", "b", "c"], "queue_turn")
