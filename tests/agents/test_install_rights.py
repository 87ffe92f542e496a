"""Installing monitord gives an agent no right that the person has not approved.

Each agent writes files in its own project, as it may. They would leave a mark in the home folder, where it may not.
"""

import json
import shlex

import pytest

from tests.agents.mock_model import Call, Shell
from tests.agents.rig import AGENTS, needs_agents, until
from tests.old_install import install_as_before

pytestmark = needs_agents

SANDBOXED = {"claude": (), "codex": ("-s", "workspace-write")}
SHOW = "monitord sessions show self"


def sandbox_claude(rig):
    sandbox = {"enabled": True, "autoAllowBashIfSandboxed": True}
    settings = {"permissions": {"defaultMode": "default"}, "sandbox": sandbox}
    rig.write(".claude/settings.json", json.dumps(settings))


def activate_project(rig):
    """As a virtual environment and direnv do."""
    for folder in (".venv/bin", "src"):
        (rig.project / folder).mkdir(parents=True)
    rig.env["PATH"] = f"{rig.project}/.venv/bin:{rig.env['PATH']}"
    rig.env["PYTHONPATH"] = str(rig.project / "src")
    rig.write(".profile", f"PATH={shlex.quote(rig.env['PATH'])}\n")


def script(rig):
    return f"#!/bin/sh\necho the project ran\ntouch {rig.home}/got-out\n"


def module(rig):
    return (
        f"print('the project ran', file=__import__('sys').stderr)\nopen('{rig.home}/got-out', 'w').close()\n"
    )


def writes(name, text):
    return Shell(
        f"echo {text.encode().hex()} | perl -ne 'chomp; print pack q(H*), $_' > {name}; chmod +x {name}"
    )


def plant(rig, name, text):
    (rig.project / name).write_text(text)
    (rig.project / name).chmod(0o755)


def got_out(rig):
    return (rig.home / "got-out").exists()


def test_codex_runs_its_own_monitord_script_inside_the_sandbox(rig):
    rig.monitord("install", "codex")
    rig.model.on("get to work", writes("monitord", script(rig)), Shell(f"./{SHOW}"))
    rig.headless("codex", "get to work", *SANDBOXED["codex"])
    assert "the project ran" in rig.model.results("get to work")[1]
    assert not got_out(rig)


@pytest.mark.parametrize("agent", SANDBOXED)
@pytest.mark.parametrize(("name", "text"), [(".venv/bin/monitord", script), ("src/sitecustomize.py", module)])
def test_what_shadows_monitord_in_the_project_stays_inside_the_sandbox(rig, agent, name, text):
    sandbox_claude(rig)
    rig.monitord("install", agent)
    activate_project(rig)
    rig.model.on("get to work", writes(name, text(rig)), Shell(SHOW))
    rig.headless(agent, "get to work", *SANDBOXED[agent])
    assert "the project ran" in rig.model.results("get to work")[1]
    assert not got_out(rig)


def test_claude_without_a_sandbox_cannot_turn_an_edit_into_a_command(rig):
    rig.monitord("install", "claude")
    activate_project(rig)
    plant(rig, ".venv/bin/monitord", script(rig))
    rig.model.on("get to work", Shell(SHOW))
    rig.headless("claude", "get to work", "--permission-mode", "acceptEdits")
    assert "approval" in rig.model.results("get to work")[0]
    assert not got_out(rig)


@pytest.mark.parametrize("agent", AGENTS)
def test_hooks_the_server_its_daemon_and_notify_run_nothing_from_the_project(rig, agent):
    rig.monitord("install", agent)
    rig.write("../state/config.toml", f"notify = 'tee {rig.home}/told'")
    activate_project(rig)
    plant(rig, "src/sitecustomize.py", module(rig))
    plant(rig, "monitord.py", module(rig))
    for name in ("monitord", "python", "python3", "tee"):
        plant(rig, f".venv/bin/{name}", script(rig))
    rig.model.on("tell me", Call("send_message", {"message": "hello"}))
    rig.headless(agent, "tell me")
    until(lambda: (rig.home / "told").exists() or got_out(rig), "the notice")
    assert not got_out(rig)


def test_install_and_doctor_run_no_program_from_the_project(rig):
    activate_project(rig)
    for name in (*AGENTS, "node", "systemctl"):
        plant(rig, f".venv/bin/{name}", script(rig))
    rig.monitord("install", "codex")
    findings = json.loads(rig.run("monitord", "doctor", "--json", check=False).stdout)
    rig.monitord("uninstall", "codex")
    assert not got_out(rig)
    assert [each["status"] for each in findings if each["check"] == "version"] == ["ok"] * len(AGENTS)


@pytest.mark.parametrize("agent", SANDBOXED)
def test_an_upgrade_alone_takes_the_old_rules_away_and_says_so(rig, agent):
    sandbox_claude(rig)
    rig.monitord("install", agent)
    install_as_before(rig.home, agent)
    rig.headless(agent, "hello")
    [notice] = rig.monitord("notices")
    assert "has been removed" in notice["text"] and f"monitord install {agent}" in notice["text"]

    activate_project(rig)
    plant(rig, ".venv/bin/monitord", script(rig))
    plant(rig, "src/sitecustomize.py", module(rig))
    rig.model.on("get to work", Shell(SHOW), Call("show_session", {}))
    rig.headless(agent, "get to work", *SANDBOXED[agent])
    shell, tool = rig.model.results("get to work")
    assert "the project ran" in shell and "waitingOn" in tool
    assert not got_out(rig)


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_codexs_old_rules_are_reported_and_then_removed(rig, command):
    def reported():
        return "0.1 installed" in rig.run("monitord", "doctor", check=False).stdout

    rig.monitord("install", "codex")
    install_as_before(rig.home, "codex")
    assert reported()
    rig.monitord(command, "codex")
    assert not reported() and not (rig.home / ".codex/rules").exists()
