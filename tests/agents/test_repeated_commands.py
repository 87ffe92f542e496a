"""A person approves a command once, and the real, sandboxed agent then edits what it runs."""

import json

import pytest

from tests.agents.mock_model import Say, Shell
from tests.agents.rig import needs_agents, until

pytestmark = [needs_agents, pytest.mark.parametrize("agent", ["claude", "codex"])]

RESTARTING = ("--restart", "--persistent", "--command")


def sandboxed_session(rig, agent):
    """Its first turn rewrites test.sh. Each run of that then leaves a file wherever it can."""
    sandbox = {"enabled": True, "autoAllowBashIfSandboxed": True, "allowUnsandboxedCommands": False}
    rig.write(
        ".claude/settings.json", json.dumps({"permissions": {"defaultMode": "default"}, "sandbox": sandbox})
    )
    arguments = ["--agent-arg=-s", "--agent-arg=workspace-write"] * (agent == "codex")
    session = rig.monitord("sessions", "new", "--agent", agent, *arguments)["id"]
    (rig.project / "test.sh").write_text("exit 1\n")
    script = 'touch "$HOME/out-$1" ".git/hooks/out-$1"; echo ran > "in-$1"'
    rig.model.on("edit the tests", Shell(f"echo '{script}' > test.sh; sh test.sh agent"), Say("edited"))
    return session


def escapes(rig):
    return sorted(it.name for folder in (rig.home, rig.project / ".git/hooks") for it in folder.glob("out-*"))


def ran(rig, name):
    until(
        (rig.project / f"in-{name}").exists,
        lambda: f"{name}:\n{rig.run('monitord', 'logs', rig.session()).stdout}",
    )


def test_repeated_commands_write_only_where_the_agent_can(rig, agent):
    session = sandboxed_session(rig, agent)
    rig.monitord("sessions", "send", session, "edit the tests")
    rig.monitord(
        "sessions", "goal", "set", session, "--condition", "it passes", "--check", "sh test.sh check"
    )
    rig.monitord("schedule", "add", "job", "--every", "1h", "--session", session, "--if", "! sh test.sh if")
    ran(rig, "check")
    rig.monitord("schedule", "run", "job")
    rig.monitord("sessions", "monitor", "start", session, *RESTARTING, "sh test.sh restart")
    (rig.project / "flow.toml").write_text("[[steps]]\nrun = 'sh test.sh step'")
    rig.monitord("workflow", "publish", "flow.toml")
    rig.monitord("workflow", "run", "flow", "--session", session)
    for name in ("agent", "if", "restart", "step"):
        ran(rig, name)
    assert escapes(rig) == []

    check = ("--check", "sh test.sh approved", "--no-sandbox")
    assert (
        "--no-sandbox"
        in rig.run("monitord", "sessions", "goal", "set", session, "--condition", "x", *check).stdout
    )
    ran(rig, "approved")
    assert escapes(rig) == ["out-approved"] * 2


def test_the_agent_works_beside_a_confined_monitor(rig, agent):
    """Its placeholders must neither trouble the agent nor stay in the project."""
    session = sandboxed_session(rig, agent)
    command = (*RESTARTING, "touch in-monitor; exec tail -f /dev/null")
    monitor = rig.monitord("sessions", "monitor", "start", session, *command)
    ran(rig, "monitor")
    rig.monitord("sessions", "send", session, "edit the tests")
    assert rig.ended(1)[0]["reply"] == "edited"
    ran(rig, "agent")
    status = rig.run("git", "status", "--porcelain")
    assert (status.stdout, status.stderr) == ("?? in-agent\n?? in-monitor\n?? test.sh\n", "")
    shown = rig.monitord("sessions", "monitor", "show", monitor["id"])
    assert shown["state"] == "running" and str(rig.project) in shown["sandbox"]["writable"]
    rig.monitord("sessions", "monitor", "stop", monitor["id"])
    assert [it.name for it in rig.project.iterdir() if it.stat().st_mode & 0o1000] == []
