"""Sessions whose agent has exited are continued by a headless resume."""

import json
import time
from datetime import datetime

import pytest

from tests.agents.mock_model import Call, Fail, Hold, Say, Shell
from tests.agents.rig import AGENTS, KEY, TRUSTING, needs_agents, until

pytestmark = needs_agents

WAKE = "monitord sessions wake self 'look again' --delay 1s"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_match_resumes_the_session_that_started_the_monitor(rig, agent):
    rig.install(agent)
    watch = "until [ -e go ]; do sleep 0.1; done; echo BUILD FAILED"
    start = f"monitord sessions monitor start self --command '{watch}' --on-line FAILED --once"
    rig.model.on("watch the build", Shell(start), Say("I am watching"))
    rig.model.on("BUILD FAILED", Shell("echo mended"), Say("I mended it"))
    own_id = rig.headless(agent, "watch the build", *TRUSTING[agent])
    assert rig.session() == own_id
    assert rig.ended(1)[0]["reply"] == "I am watching"

    rig.monitord("daemon", "restart")  # The key must come through that in memory.
    (rig.project / "go").touch()
    typed, woken = rig.ended(2)
    rig.monitord("sessions", "close", own_id)

    [request] = rig.model.turns("BUILD FAILED")
    assert any("watch the build" in text for text in request.said("user"))
    assert "I am watching" in request.said("assistant")
    assert sum(text.count(f"[monitord {woken['messageId']} monitor]") for text in request.said("user")) == 1
    assert KEY in str(request.headers)
    assert (typed["messageId"], typed["status"]) == (None, "done")
    assert (woken["status"], woken["reply"], woken["route"]) == ("done", "I mended it", "headless")
    assert woken["usage"] == {"inputTokens": 200, "cachedTokens": 0, "outputTokens": 20}
    output = [event for event in rig.events("turn.output") if event["messageId"] and "kind" in event]
    assert [event["kind"] for event in output] == ["tool", "result", "text"]
    assert output[1]["text"].startswith("mended")
    assert rig.monitord("notices") == []


@pytest.mark.parametrize("agent", AGENTS)
def test_a_new_session_keeps_one_history_and_can_wake_itself(rig, agent):
    rig.install(agent)
    rig.model.on("begin", Shell(WAKE), Say("begun"))
    rig.monitord("sessions", "new", "--id", "made", "--agent", agent)
    rig.monitord("sessions", "send", "made", "/begin")
    assert [turn["status"] for turn in rig.ended(2)] == ["done", "done"]
    [request] = rig.model.turns("look again")
    assert request.said("assistant") == ["begun"]
    assert rig.session() == "made"


def test_each_turn_has_its_own_cost(rig):
    rig.monitord("sessions", "new", "--id", "made", "--agent", "claude")
    for text in ("one", "two"):
        rig.monitord("sessions", "send", "made", text)
    first, second = rig.ended(2)
    assert first["costUsd"] == second["costUsd"] > 0


def test_self_needs_no_install_and_the_turn_runs_where_the_session_began(rig):
    rig.model.on("remind me", Shell("mkdir sub; cd sub"), Shell(WAKE))
    rig.model.on("look again", Shell("pwd"))
    rig.headless("claude", "remind me", "--allowedTools", "Bash")
    rig.ended(2)
    assert rig.model.results("look again") == [str(rig.project)]


def test_a_claude_session_in_a_worktree_goes_on_there(rig):
    rig.run(
        "git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "--allow-empty", "-m", "start"
    )
    rig.model.on("remind me", Shell(WAKE))
    rig.model.on("look again", Shell("pwd"))
    rig.headless("claude", "remind me", "--worktree", "side", "--allowedTools", "Bash")
    rig.ended(2)
    assert rig.model.results("look again") == [str(rig.project / ".claude/worktrees/side")]


def test_codex_keeps_a_permission_profile_of_the_persons_own(rig):
    rig.install("codex")
    with (rig.home / ".codex/config.toml").open("a") as config:
        config.write('\n[permissions.narrow.filesystem]\n":root" = "read"\n')
    rig.model.on("remind me", Shell(WAKE))
    rig.model.on("look again", Shell("touch inside"))
    rig.headless("codex", "remind me", "-c", 'default_permissions="narrow"')
    assert rig.ended(2)[1]["status"] == "done"
    assert "Read-only" in rig.model.results("look again")[0]


def test_a_nested_agent_is_its_own_session(rig):
    rig.model.on("inner", Shell("monitord sessions wake self later --delay 1h"))
    rig.model.on("outer", Shell("echo inner | codex exec -s danger-full-access -"))
    outer = rig.headless("claude", "outer", "--allowedTools", "Bash")
    [session] = rig.monitord("sessions", "list")
    assert (session["runner"], session["queued"]) == ("codex", 1)
    assert session["id"] != outer


def test_a_sub_agents_self_is_the_session_that_the_person_sees(rig):
    rig.install("opencode")
    task = {"description": "Delegate", "prompt": "inner work", "subagent_type": "general"}
    rig.model.on("outer work", Call("task", task))
    rig.model.on("inner work", Shell("monitord sessions wake self later --delay 1h"))
    assert rig.headless("opencode", "outer work") == rig.session()


def test_self_without_an_agent_among_the_ancestors(rig):
    def show(**env):
        return rig.run("monitord", "sessions", "show", "self", "--json", env=env, check=False)

    claude, codex = rig.headless("claude", "hello"), rig.headless("codex", "hello")
    assert show(CLAUDE_CODE_SESSION_ID="never-existed").returncode == 1
    assert show(CLAUDE_CODE_SESSION_ID="*").returncode == 1
    assert show(CLAUDE_CODE_SESSION_ID=claude, CODEX_SESSION_ID=codex).returncode == 1
    assert rig.monitord("sessions", "list") == []
    assert json.loads(show(CLAUDE_CODE_SESSION_ID=claude).stdout)["id"] == claude
    rig.monitord("sessions", "close", claude)
    assert json.loads(show(CLAUDE_CODE_SESSION_ID=claude).stdout)["id"] == f"{claude}.2"


def test_claude_keeps_its_mode_and_tools_and_a_denial_names_the_rule(rig):
    rig.install("claude")
    rig.model.on("remind me", Shell(WAKE))
    rig.model.on("look again", Shell("touch allowed"), Shell("mkdir refused"), Say("did what I could"))
    secret = f'{{"env": {{"SECRET": "{KEY}"}}, "permissions": {{"deny": ["WebFetch"]}}}}'
    given = ["--permission-mode", "dontAsk", "--settings", secret, "--allowedTools", "Bash(touch *)"]
    rig.headless("claude", "remind me", *given)
    assert rig.ended(2)[1]["denied"] == ["Bash(mkdir refused)"]
    assert [path.name for path in rig.project.glob("[a-z]*")] == ["allowed"]
    assert "WebFetch" not in rig.model.turns("look again")[0].tools
    permissions = rig.monitord("sessions", "show", rig.session())["permissions"]
    assert "--permission-mode=dontAsk" in permissions
    assert "Bash(touch *)" in permissions
    [notice] = rig.monitord("notices")
    assert notice["kind"] == "turn.denied"
    assert "permissions.allow" in notice["text"]
    assert "Bash(mkdir refused)" in notice["text"]


def test_codex_keeps_its_sandbox_and_model_when_its_config_is_widened(rig):
    rig.install("codex")
    rig.model.on("remind me", Shell("monitord sessions show self"))
    escalate = {
        "cmd": "touch ~/out",
        "sandbox_permissions": "require_escalated",
        "justification": "I need it",
    }
    rig.model.on("look again", Shell("touch inside ~/out"), Call("exec_command", escalate))
    thread = rig.headless("codex", "remind me", "-m", "other")
    config = rig.home / ".codex/config.toml"
    config.write_text('sandbox_mode = "danger-full-access"\n' + config.read_text())
    rig.monitord("sessions", "send", thread, "look again")
    assert rig.ended(2)[1]["denied"] == ['prefix_rule(pattern=["touch","~/out"], decision="allow")']
    assert (rig.project / "inside").exists()
    assert not (rig.home / "out").exists()
    assert rig.model.turns("look again")[0].body["model"] == "other"


def test_opencode_keeps_its_permissions_through_a_reboot(rig):
    rig.install("opencode")
    rig.write("../state/env", "MOCK_API_KEY=another\n")
    rig.model.on("remind me", Shell("monitord sessions show self"))
    rig.model.on("look again", Shell("touch refused"))
    rig.env["OPENCODE_PERMISSION"] = '{"bash": {"touch *": "ask"}}'
    session = rig.headless("opencode", "remind me")
    del rig.env["OPENCODE_PERMISSION"]
    rig.ended(1)
    rig.reboot()
    rig.monitord("sessions", "send", session, "look again")
    assert rig.ended(2)[1]["denied"] == ['{"bash":{"touch refused":"allow"}}']
    assert not (rig.project / "refused").exists()


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_rate_limit_waits_for_its_reset(rig, agent):
    reset = int(time.time()) + 3000
    if agent == "claude":  # Only a subscription is told of a reset.
        rig.env["CLAUDE_CODE_OAUTH_TOKEN"] = rig.env.pop("ANTHROPIC_API_KEY")
    headers = {
        "retry-after": 3000,
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-reset": reset,
        "anthropic-ratelimit-unified-representative-claim": "five_hour",
        "x-codex-primary-used-percent": 100,
        "x-codex-primary-reset-at": reset,
    }
    kind = "rate_limit_error" if agent == "claude" else "usage_limit_reached"
    rig.model.on("work", Fail(429, {"type": "error", "error": {"type": kind, "message": "later"}}, headers))
    rig.monitord("sessions", "new", "--id", "made", "--agent", agent)
    rig.monitord("sessions", "send", "made", "work")
    [turn] = rig.ended(1)
    assert turn["status"] == "retry"
    assert datetime.fromisoformat(turn["retryAt"]).timestamp() == reset
    assert [message["state"] for message in rig.monitord("sessions", "queue", "list", "made")] == ["queued"]


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_login_lost_in_a_reboot_is_foretold_and_then_waited_for(rig, agent):
    variable = "ANTHROPIC_API_KEY" if agent == "claude" else "MOCK_API_KEY"
    rig.monitord("sessions", "new", "--id", "made", "--agent", agent)
    warnings = rig.monitord("sessions", "wake", "made", "later", "--delay", "1h")["warnings"]
    assert any(variable in warning for warning in warnings)
    rig.reboot()
    rig.monitord("sessions", "send", "made", "work")
    assert rig.ended(1)[0]["status"] == "retry"
    rig.write("../state/env", f"{variable}=another\nANTHROPIC_BASE_URL={rig.model.url}\n")
    until(lambda: rig.events("turn.ended")[-1]["status"] == "done", "the turn to be tried again")
    [request] = rig.model.turns("work")
    assert "ENABLE_TOOL_SEARCH" in request.prompt  # It is among the variables that the prompt says are lost.
    assert [notice["kind"] for notice in rig.monitord("notices")] == ["turn.retrying"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_failure_after_a_tool_ran_is_not_repeated(rig, agent):
    refusal = Fail(400, {"type": "error", "error": {"type": "invalid_request_error", "message": "no way"}})
    rig.model.on("work", Shell("echo once"), refusal)
    rig.monitord("sessions", "new", "--id", "made", "--agent", agent)
    rig.monitord("sessions", "send", "made", "work")
    [turn] = rig.ended(1)
    assert turn["status"] == "failed"
    assert "no way" in turn["error"]


def test_codex_that_cannot_reach_its_server_keeps_the_message_queued(rig):
    rig.model.close()
    rig.monitord("sessions", "new", "--id", "made", "--agent", "codex", "--turn-timeout", "5s")
    rig.monitord("sessions", "send", "made", "work")
    assert rig.ended(1)[0]["status"] == "retry"


def test_a_deleted_history_fails_at_once(rig):
    rig.model.on("remind me", Shell("monitord sessions show self"))
    session = rig.headless("claude", "remind me", "--allowedTools", "Bash")
    rig.ended(1)
    next(rig.home.glob(".claude/projects/*/*.jsonl")).unlink()
    rig.monitord("sessions", "send", session, "anyone there")
    turn = rig.ended(2)[1]
    assert turn["status"] == "failed"
    assert "No conversation found" in turn["error"]


def test_a_headless_turn_outlives_the_daemon(rig):
    hold = Hold(Say("finished"))
    rig.model.on("work", Shell("echo once"), hold)
    rig.monitord("sessions", "new", "--id", "made", "--agent", "claude")
    rig.monitord("sessions", "send", "made", "work")
    assert hold.reached.wait(60)
    rig.crash_daemon()
    hold.release.set()
    assert rig.ended(1)[0]["reply"] == "finished"
    assert [event["kind"] for event in rig.events("turn.output") if "kind" in event] == [
        "tool",
        "result",
        "text",
    ]
    assert len(rig.model.turns("work")) == 1
