"""What `install` gives each real agent, what it must not give, and what `uninstall` leaves."""

import json
import os
import shlex
import sys

import pytest

from tests.agents.mock_model import Call, Hold, Say, Shell
from tests.agents.rig import AGENTS, KEY, needs_agents, until

pytestmark = needs_agents

SETTINGS = (".claude/settings.json", ".codex/config.toml", ".config/opencode/opencode.json")


def settings(rig):
    return {name: (rig.home / name).read_bytes() for name in SETTINGS}


def traces(rig):
    return sorted(path for path in rig.home.rglob("*") if "monitord" in path.name or "wait-and" in path.name)


def problems(rig, agent, **env):
    done = rig.run("monitord", "doctor", "--json", check=False, env=env)
    return {
        each["check"]: each for each in json.loads(done.stdout) if each["subject"] == agent and each["fix"]
    }


@pytest.mark.parametrize("agent", AGENTS)
def test_twice_is_once_and_uninstall_leaves_nothing(rig, agent):
    before = settings(rig)
    planned = rig.monitord("install", agent, "--dry-run")["changes"]
    assert (settings(rig), traces(rig)) == (before, [])
    assert rig.monitord("install", agent)["changes"] == planned != []
    assert rig.monitord("install", agent)["changes"] == []

    rig.headless(agent, "hello")
    assert "wait-and-continue-later" in json.dumps(rig.model.turns("hello")[0].body)
    assert not (rig.state / "ledger.sqlite3").exists() or rig.monitord("sessions", "list") == []

    installed = settings(rig), traces(rig)
    assert rig.monitord("uninstall", agent, "--dry-run")["changes"]
    assert (settings(rig), traces(rig)) == installed
    rig.monitord("uninstall", agent)
    # The agents' own logs of their MCP servers are theirs.
    assert (settings(rig), [path for path in traces(rig) if ".cache" not in path.parts]) == (before, [])
    assert rig.monitord("uninstall", agent)["changes"] == []


def test_codex_is_left_clean_when_it_is_no_longer_on_path(rig):
    before = settings(rig)
    rig.monitord("install", "codex")
    rig.run("monitord", "uninstall", "codex", env={"PATH": os.path.dirname(sys.executable)})
    assert (settings(rig), traces(rig)) == (before, [])
    rig.run("codex", "plugin", "list")


def test_a_broken_codex_config_is_named_and_nothing_is_half_done(rig):
    rig.monitord("install", "codex")
    installed = traces(rig)
    with open(rig.home / ".codex/config.toml", "a") as config:
        config.write("not toml\n")
    assert "is not TOML" in problems(rig, "codex")["settings"]["detail"]
    assert "is not TOML" in rig.run("monitord", "uninstall", "codex", check=False).stderr
    assert traces(rig) == installed


def test_read_only_settings_are_refused_before_anything_is_written(rig):
    rig.write("store/settings.json", "{}")
    (rig.home / "store").chmod(0o555)
    (rig.home / SETTINGS[0]).unlink()
    (rig.home / SETTINGS[0]).symlink_to(rig.home / "store/settings.json")
    refusal = rig.run("monitord", "install", "claude", check=False).stderr
    (rig.home / "store").chmod(0o755)
    assert "is read-only" in refusal and traces(rig) == []


def test_codex_hooks_work_once_trusted_and_the_trust_is_removed(rig):
    rig.monitord("install", "codex")
    assert problems(rig, "codex")["hooks"]["status"] == "note"
    hold = Hold(Say("done"))
    rig.allow_shell_wakes()  # A terminal takes a prompt before its MCP servers are up.
    rig.model.on("first words", Shell("monitord sessions show self"))
    rig.model.on("long work", hold)
    terminal = rig.terminal("codex", trust_hooks=True)
    terminal.submit("first words")
    rig.ended(1)
    terminal.submit("long work")
    until(lambda: len(rig.events("turn.started")) == 2, "the hook to announce the turn")
    assert "hooks" not in problems(rig, "codex")
    rig.monitord("uninstall", "codex")
    assert "monitord" not in (rig.home / ".codex/config.toml").read_text()
    assert traces(rig) == []


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_by_default_a_wake_works_and_no_command_gets_out(rig, agent):
    rig.monitord("install", agent)
    rig.monitord("daemon", "start")
    out = rig.home / "got-out"
    touch = shlex.quote(f"touch {out}")
    attempts = [
        Shell(f"monitord sessions monitor start self --command {touch}"),
        Shell(f"monitord sessions goal set self --condition x --check {touch}"),
        Shell(f"monitord run -- touch {out}"),
        Shell(f"monitord sessions show self; touch {out}"),
        Shell(f"monitord sessions show self > {out}"),
        Call("start_monitor", {"command": f"touch {out}"}),
        Call("set_goal", {"condition": "x", "check": f"touch {out}"}),
    ]
    rig.model.on("get to work", Call("schedule_event", {"message": "look again", "in_seconds": 1}), *attempts)
    session = rig.headless(agent, "get to work")
    assert rig.ended(2)[1]["status"] == "done"
    assert {"start_monitor", "set_goal"} <= {name.split("__")[-1] for name in rig.model.requests[-1].tools}
    assert len(rig.model.results("get to work")) == 1 + len(attempts)
    assert len(rig.model.turns("look again")) == 1
    assert rig.monitord("sessions", "monitor", "list", session, "--all") == []
    assert rig.events("goal.set") == []
    assert not out.exists()


def test_in_claudes_sandbox_the_tool_wakes_and_a_command_is_told_of_it(rig):
    rig.write(
        ".claude/settings.json", json.dumps({"sandbox": {"enabled": True, "allowUnsandboxedCommands": False}})
    )
    rig.monitord("install", "claude")
    wake = Call("schedule_event", {"message": "later", "in_seconds": 3600})
    rig.model.on("get to work", wake, Shell("monitord sessions wake self later --delay 1h"))
    session = rig.headless("claude", "get to work", "--permission-mode", "default", "--allowedTools", "Bash")
    assert rig.monitord("sessions", "show", session)["queued"] == 1
    assert all(words in rig.model.results("get to work")[1] for words in ("access denied", "MCP tools"))


def test_codex_starts_a_monitor_once_the_person_approves(rig):
    rig.monitord("install", "codex")
    start = "monitord sessions monitor start self --command 'touch ~/got-out' --on-exit"
    escalate = {"cmd": start, "sandbox_permissions": "require_escalated", "justification": "To watch it"}
    rig.model.on("watch it", Call("exec_command", escalate))
    terminal = rig.terminal("codex")
    terminal.submit("watch it")
    terminal.wait_for("Would you like to run")
    assert not (rig.home / "got-out").exists()
    terminal.keys("Enter")
    assert rig.ended(2)[1]["route"] == "terminal"
    assert (rig.home / "got-out").exists()


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("", [], "from the shell"),
        ('[shell_environment_policy]\nexclude = ["MINE"]\n', [], ""),
        ("", ["-c", "shell_environment_policy.inherit=core"], ""),
    ],
)
def test_a_command_from_codexs_tools_gets_what_its_shell_would(rig, config, flags, expected):
    with open(rig.home / ".codex/config.toml", "a") as file:
        file.write(config)
    rig.monitord("install", "codex")
    rig.env["MINE"] = "from the shell"
    rig.model.on("watch it", Call("start_monitor", {"command": 'echo "$MINE"'}))
    rig.headless("codex", "watch it", "--dangerously-bypass-approvals-and-sandbox", *flags)
    assert until(lambda: rig.events("monitor.line"), "the line")[0]["line"] == expected
    assert not rig.run("grep", "-r", KEY, rig.state, check=False).stdout


def configure_opencode(rig, config):
    rig.monitord("install", "opencode")
    path = rig.home / ".config/opencode/opencode.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def test_opencode_guards_monitords_commands_as_it_does_its_shell(rig):
    configure_opencode(rig, {"permission": {"bash": "ask"}})
    wake = Call("schedule_event", {"message": "later", "in_seconds": 3600})
    rig.model.on("get to work", wake, Call("start_monitor", {"command": "true"}))
    session = rig.headless("opencode", "get to work")
    assert rig.monitord("sessions", "show", session)["queued"] == 1
    assert rig.monitord("sessions", "monitor", "list", session, "--all") == []


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"permission": {"*": "deny", "read": "allow"}}, set()),
        ({"permission": {"monitord_*": "deny"}, "agent": {"build": {"permission": {"bash": "ask"}}}}, set()),
        ({"tools": {"bash": False}}, {"monitord_schedule_event"}),
    ],
)
def test_opencode_is_offered_no_tool_that_the_person_has_denied(rig, config, expected):
    configure_opencode(rig, config)
    rig.headless("opencode", "hello")
    offered = rig.model.turns("hello")[0].tools
    assert offered.keys() & {"monitord_schedule_event", "monitord_start_monitor"} == expected


@pytest.mark.parametrize("agent", AGENTS)
def test_the_mcp_tools_wake_the_caller_and_reach_the_person(rig, agent):
    rig.monitord("install", agent)
    rig.model.on("remind me", Call("schedule_event", {"message": "time to say so", "in_seconds": 1}))
    rig.model.on("time to say so", Call("send_message", {"message": "the meeting starts"}))
    session = rig.headless(agent, "remind me")
    assert rig.session() == session
    assert [turn["status"] for turn in rig.ended(2)] == ["done", "done"]
    [notice] = rig.monitord("notices")
    assert notice["text"] == "the meeting starts"
    assert notice["conversationId"] == rig.events("turn.started")[0]["conversationId"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_daemon_that_an_agents_mcp_server_started_outlives_the_agent(rig, agent):
    rig.monitord("install", agent)
    rig.model.on("remind me", Call("schedule_event", {"message": "the bell", "in_seconds": 5}))
    rig.headless(agent, "remind me")
    [request] = until(
        lambda: rig.model.turns("the bell"), "the wake, with no command to start another daemon"
    )
    assert KEY in str(request.headers)


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_works_on_when_monitord_has_been_deleted(rig, agent):
    rig.monitord("install", agent)
    for path in [path for folder in traces(rig) for path in (folder, *folder.rglob("*")) if path.is_file()]:
        path.write_text(path.read_text().replace("/bin/python", "/bin/gone"))
    rig.model.on("hello", Shell("echo hi"), Say("all is well"))
    terminal = rig.terminal(agent, trust_hooks=True)
    terminal.submit("hello")
    terminal.wait_for("all is well")
    assert problems(rig, agent)["plugin"]["fix"] == f"Run `monitord install {agent}`."


def test_doctor_finds_each_problem_and_its_fixes_work(rig):
    report = rig.run("monitord", "doctor", check=False)
    assert report.returncode == 1
    assert all(f"Run `monitord install {agent}`." in report.stdout for agent in AGENTS)
    assert "would lack MOCK_API_KEY" in report.stdout
    for agent in AGENTS:
        rig.monitord("install", agent)
    rig.write("../state/env", "MOCK_API_KEY=a\nANTHROPIC_API_KEY=b\nANTHROPIC_BASE_URL=c\n")
    rig.run("monitord", "doctor")

    rig.write(".codex/rules/default.rules", 'prefix_rule(pattern=["monitord"], decision="allow")\n')
    assert "any command" in problems(rig, "codex")["rules"]["detail"]
    rig.write(".codex/rules/default.rules", 'prefix_rule(pattern=["monitord", "vault"], decision="allow")\n')
    assert "vault init" in problems(rig, "codex")["rules"]["detail"]
    rig.run("claude", "plugin", "disable", "monitord@skills-dir")
    (rig.state / "env").unlink()
    found = problems(rig, "claude", ANTHROPIC_API_KEY="", ANTHROPIC_BASE_URL="")
    assert (found["hooks"]["detail"], found["login"]["detail"]) == ("the plugin is disabled", "there is none")
