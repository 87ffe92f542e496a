"""What becomes of an install by version 0.1, and of one from inside a project. Claude Code is only a name on PATH."""

import json
import os
import plistlib
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from monitord.install import launchers
from monitord.install.changes import Changes
from tests.old_install import install_as_before

THEIRS = {"permissions": {"allow": ["Bash(ls)", "Bash(monitord sessions show self *)"]}}


@pytest.fixture
def settings(one_box):
    (one_box.home / "claude").touch(0o755)
    one_box.env["PATH"] = str(one_box.home)
    path = one_box.home / ".claude/settings.json"
    path.parent.mkdir()
    path.write_text(json.dumps(THEIRS))
    return path


@pytest.fixture
def old(one_box, settings):
    one_box.cli("install", "claude")
    install_as_before(one_box.home, "claude")
    receipt = settings.parent / "skills/monitord/before.json"
    receipt.write_text(json.dumps([*json.loads(receipt.read_text()), THEIRS["permissions"]["allow"][1]]))
    return settings


def reported(box):
    return any("0.1 installed" in each["detail"] for each in box.json("doctor", status=None))


def shell_rules(settings):
    values = json.loads(settings.read_text())
    return [rule for rule in values["permissions"]["allow"] if "Bash" in rule], values.get("sandbox")


@pytest.mark.parametrize("command", ["install claude", "uninstall claude", "hook claude", "daemon start"])
def test_each_first_run_removes_monitords_rules_and_keeps_the_persons(one_box, old, command):
    assert reported(one_box)
    one_box.cli(*command.split())
    assert shell_rules(old) == (THEIRS["permissions"]["allow"], None)
    assert not reported(one_box)
    assert len(one_box.json("notices")) == ("install" not in command)
    one_box.cli("uninstall", "claude")
    assert json.loads(old.read_text()) == THEIRS


def test_a_hook_ignores_pythonpath(one_box, settings):
    one_box.cli("install", "claude")
    hooks = json.loads((settings.parent / "skills/monitord/hooks/hooks.json").read_text())
    (one_box.cwd / "sitecustomize.py").write_text("open('ran', 'w').close()")
    env = {**one_box.env, "PYTHONPATH": "."}
    command = hooks["hooks"]["Stop"][0]["hooks"][0]["command"]
    subprocess.run(command, shell=True, env=env, cwd=one_box.cwd, input=b"{}", check=True)
    assert not (one_box.cwd / "ran").exists() and not one_box.state.exists()


def test_the_rules_go_even_if_the_plugin_was_deleted(one_box, old):
    (old.parent / "skills").rename(one_box.root / "elsewhere")
    assert reported(one_box)
    one_box.cli("install", "claude")
    assert "monitord sessions" not in old.read_text()


def test_rules_that_cannot_be_removed_raise_a_notice(one_box, old):
    old.write_text(old.read_text() + ",")
    [notice] = one_box.json("notices")
    assert "could not be removed" in notice["text"] and str(old) in notice["text"]


@pytest.mark.parametrize("spell", [shlex.join, json.dumps, lambda argv: plistlib.dumps(argv).decode()])
def test_an_old_command_is_mended_in_every_spelling(tmp_path, spell):
    path = tmp_path / "file"
    path.write_text(spell(["/a -P b/python", "-P", "-m", "monitord", "mcp"]))
    launchers.isolate(path, Changes(dry_run=False))
    assert path.read_text() == spell(["/a -P b/python", "-EP", "-m", "monitord", "mcp"])


@pytest.mark.parametrize("target", ["claude", "service"])
def test_an_install_from_a_projects_environment_is_refused(one_box, settings, target):
    project = one_box.root / "project"
    (project / ".git").mkdir(parents=True)
    (project / "env").symlink_to(sys.prefix)
    python = project / "env" / Path(sys.executable).relative_to(sys.prefix)
    argv = [python, "-m", "monitord", "install", target]
    done = subprocess.run(argv, env=one_box.env, cwd=os.sep, capture_output=True, text=True)
    assert done.returncode == 1 and f"in the project {project}" in done.stderr
    assert list(settings.parent.iterdir()) == [settings] and json.loads(settings.read_text()) == THEIRS
