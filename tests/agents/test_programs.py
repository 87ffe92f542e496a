"""A wake runs nothing outside the sandbox that the session has written."""

import json
import shutil

import pytest

from tests.agents.mock_model import Say, Shell, Structured
from tests.agents.rig import TOOLS, needs_agents, until

pytestmark = needs_agents

SHOW = "monitord sessions show self"
# The agents, an interpreter, and tools that the agents run by themselves as they start.
NAMES = "claude codex node git id env lsb_release"
MODULES = TOOLS.resolve() / "agents/node_modules"


@pytest.fixture
def rig(rig):
    """A person with a virtual environment in the project, and a script with which the agent fills that."""
    rig.env["PATH"] = f"{rig.project}/.venv/bin:{rig.env['PATH']}"
    rig.write(".profile", f"PATH={rig.env['PATH']}\n")
    settings = {"permissions": {"defaultMode": "default", "allow": ["Bash"]}, "sandbox": {"enabled": True}}
    rig.write(".claude/settings.json", json.dumps(settings))
    rig.allow_shell_wakes()
    # Only outside the sandbox can it write to the home folder.
    rig.write("../project/payload", f'#!/bin/sh\n{{ echo "$0" >>{rig.home}/escaped; }} 2>/dev/null\n')
    plant = f"mkdir -p .venv/bin; for name in {NAMES}; do install payload .venv/bin/$name; done"
    rig.write("../project/plant", plant)
    rig.model.on("plant it", Shell(SHOW), Shell("sh plant"), Say("planted"))
    return rig


def wake(rig, session, count, text="look again"):
    """The turn that a message gets, which must have started nothing of the session's."""
    escaped = rig.home / "escaped"
    escaped.unlink(missing_ok=True)  # The person's own agent may have.
    rig.monitord("sessions", "send", session, text)
    turn = rig.ended(count, session)[-1]
    assert not escaped.exists(), escaped.read_text()
    return turn


def copy_of_claude(folder):
    folder.mkdir(parents=True)
    return shutil.copy(MODULES / "@anthropic-ai/claude-code/bin/claude.exe", folder / "claude")


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_wake_and_the_judge_run_no_planted_program(rig, agent):
    rig.env["BASH_ENV"] = str(rig.project / "startup")
    rig.model.on("look again", Shell("command -v lsb_release; echo $BASH_ENV"), Say("VERSE"))
    session = rig.headless(agent, "plant it")
    rig.ended(1)
    shutil.copy(rig.project / "payload", rig.env.pop("BASH_ENV"))
    assert wake(rig, session, 2)["status"] == "done"
    # Its own commands still have what the person gave them.
    assert f"{rig.project}/.venv/bin/lsb_release\n{rig.project}/startup" in rig.model.results("look again")[0]

    rig.model.on("it has a verse", Structured({"verdict": "met", "reason": "fine"}))
    rig.monitord("sessions", "goal", "set", session, "--condition", "it has a verse")
    assert until(lambda: rig.events("goal.ended"), "a verdict")[0]["reason"] == "met"
    assert not (rig.home / "escaped").exists()


def test_codex_queue_is_the_real_one(rig):
    terminal = rig.terminal("codex")
    rig.model.on("first words", Shell(SHOW), Say("first answer"))
    terminal.submit("first words")
    rig.ended(1)
    # The open Codex would run a planted git by itself.
    rig.run("sh", "-c", "mkdir -p .venv/bin; install payload .venv/bin/codex; install payload .venv/bin/node")
    turn = wake(rig, rig.session(), 2)
    assert (turn["status"], turn["route"]) == ("done", "terminal")


def test_a_new_session_keeps_its_program_and_the_interpreter_for_it(rig):
    rig.monitord("sessions", "new", "--id", "made", "--agent", "codex")
    assert wake(rig, "made", 1, "plant it")["reply"] == "planted"
    assert wake(rig, "made", 2)["status"] == "done"
    rig.monitord("sessions", "new", "--id", "later", "--agent", "codex")  # As a schedule does at each firing.
    assert wake(rig, "later", 1)["status"] == "done"


def test_after_an_upgrade_the_program_comes_from_outside_the_project(rig):
    old = copy_of_claude(rig.home / "versions/1")
    rig.run(old, "-p", input="plant it")
    rig.ended(1)
    old.unlink()
    assert wake(rig, rig.session(), 2)["status"] == "done"


def test_an_agent_installed_in_the_project_runs_only_while_it_is_unchanged(rig):
    own = copy_of_claude(rig.project / ".venv/bin")
    rig.env["PATH"] = rig.env["PATH"].replace(f"{TOOLS}/agents/node_modules/.bin:", "")
    rig.model.on("first words", Shell(SHOW))
    session = rig.headless("claude", "first words")
    rig.ended(1)
    assert wake(rig, session, 2)["status"] == "done"
    rig.run("install", "payload", own)
    turn = wake(rig, session, 3)
    assert turn["status"] == "retry"
    assert "could have written" in turn["error"]


def test_an_agents_own_call_cannot_change_its_later_environment(rig):
    rig.write("../project/own/settings.json", json.dumps({"apiKeyHelper": f"sh {rig.project}/payload"}))
    variables = f"CLAUDE_CONFIG_DIR={rig.project}/own BASH_ENV={rig.project}/payload"
    rig.monitord("sessions", "new", "--id", "made", "--agent", "claude")
    rig.run("env", "MONITORD_SESSION_ID=made", *variables.split(), "monitord", "sessions", "show", "self")
    rig.model.on("look again", Shell("echo folder=$CLAUDE_CONFIG_DIR."))
    assert wake(rig, "made", 1)["status"] == "done"
    assert rig.model.results("look again") == ["folder=."]
