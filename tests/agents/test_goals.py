"""A goal in plain words is judged through the session's own CLI."""

import pytest

from tests.agents.mock_model import Fail, Say, Shell, Structured
from tests.agents.rig import AGENTS, TRUSTING, needs_agents, until

pytestmark = needs_agents

SET = "monitord sessions goal set self --condition 'the poem has two verses'"


def script_the_poem(rig):
    def judge(request):
        done = "VERSE-TWO" in request.prompt
        return Structured(
            {"verdict": "met" if done else "unmet", "reason": "fine" if done else "add a verse"}
        )

    rig.model.on("the poem has two verses", judge)
    rig.model.on("add a verse", Shell("echo verse-two | tr a-z A-Z"), Say("I added one"))
    rig.model.on("VERSE-", judge)


def judgements(rig):
    return [request for request in rig.model.requests if "VERSE-" in request.prompt and not request.step]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_goal_is_judged_continues_and_clears(rig, agent):
    rig.install(agent)
    if agent == "codex":  # The person's own servers must not reach the judge either.
        rig.run("codex", "mcp", "add", "theirs", "--", "monitord", "mcp")
    script_the_poem(rig)
    rig.model.on("compose", Shell(SET), Say("VERSE-ONE"))
    session = rig.headless(agent, "compose", *TRUSTING[agent])

    [ended] = until(lambda: rig.events("goal.ended"), lambda: rig.run("monitord", "logs", session).stdout)
    assert ended["reason"] == "met"
    assert [event["verdict"] for event in rig.events("goal.evaluated")] == ["unmet", "met"]
    assert rig.monitord("sessions", "goal", "show", session) is None
    [continued] = rig.model.turns("add a verse")[:1]
    assert continued.said("assistant") == ["VERSE-ONE"]
    assert len(judgements(rig)) == 2
    for request in judgements(rig):
        assert set(request.tools) <= {"StructuredOutput", "request_user_input"}
        assert request.said("assistant") == []
    assert len(rig.monitord("sessions", "list")) == 1


@pytest.mark.parametrize(
    ("agent", "hooks"),
    [("claude", True), ("claude", False), ("codex", True), ("codex", False), ("opencode", True)],
)
def test_a_typed_turn_is_judged(rig, agent, hooks):
    if hooks or agent == "codex":
        rig.install(agent)
    script_the_poem(rig)
    rig.model.on("compose", Shell("monitord sessions wake self later --delay 1h"), Say("VERSE-ONE"))
    rig.model.on("go on", Say("VERSE-TWO"))
    terminal = rig.terminal(agent, *(TRUSTING[agent] if agent == "claude" else ()), trust_hooks=hooks)
    terminal.submit("compose")
    rig.ended(1)
    rig.monitord("sessions", "goal", "set", rig.session(), "--condition", "the poem has two verses")
    terminal.submit("go on")
    assert until(lambda: rig.events("goal.ended"), "the goal to end")[0]["reason"] == "met"
    assert [(turn["messageId"], turn["reply"]) for turn in rig.ended(2)] == [
        (None, "VERSE-ONE"),
        (None, "VERSE-TWO"),
    ]


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_judge_that_fails_says_why(rig, agent):
    refusal = {"type": "error", "error": {"type": "invalid_request_error", "message": "no such model"}}
    rig.model.on("the poem has two verses", Fail(400, refusal))
    rig.monitord("sessions", "new", "--id", "made", "--agent", agent)
    rig.monitord("sessions", "send", "made", "compose")
    rig.monitord("sessions", "goal", "set", "made", "--condition", "the poem has two verses")
    assert "no such model" in until(lambda: rig.monitord("notices"), "a notice")[0]["text"]
