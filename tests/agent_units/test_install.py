"""Claude Code's install, which needs no more of it than a name on PATH, and what is allowed in advance."""

import json
import re
import shlex
import socket

import pytest

import monitord
from monitord import cli
from monitord.cli.command import parse
from monitord.install.plugin import SAFE_TOOLS, resource


@pytest.fixture
def settings(one_box):
    """The path of the person's settings. PATH has no service manager, so the real one is left alone."""
    (one_box.home / "claude").touch(0o755)
    one_box.env["PATH"] = str(one_box.home)
    (one_box.home / ".claude").mkdir()
    return one_box.home / ".claude/settings.json"


THEIRS = {
    "model": "é😀",
    "permissions": {"allow": ["Bash(ls)", "mcp__plugin_monitord_monitord__schedule_event"]},
    "sandbox": {},
}


@pytest.mark.parametrize(
    "text",
    [
        None,
        "{}",
        '{"permissions": {"allow": []}}\n',
        '{"cut": "\\ud83d"}',
        json.dumps(THEIRS, indent=4, ensure_ascii=False) + "\n",
        json.dumps(THEIRS, indent="\t", ensure_ascii=False).replace("\n", "\r\n"),
    ],
)
def test_uninstall_gives_the_settings_back(one_box, settings, text):
    if text:
        settings.write_bytes(text.encode())
    one_box.cli("install", "claude")
    allowed = json.loads(settings.read_text())["permissions"]["allow"]
    assert allowed.count("mcp__plugin_monitord_monitord__schedule_event") == 1
    assert one_box.cli("install", "claude").stdout == "Nothing to change.\n"
    one_box.cli("uninstall", "claude")
    assert [path.read_bytes().decode() for path in settings.parent.iterdir()] == ([text] if text else [])


def test_linked_settings_stay_linked_and_later_edits_stay(one_box, settings):
    real = one_box.home / "dotfiles.json"
    real.write_bytes(b'\xef\xbb\xbf{"model": "a"}')
    real.chmod(0o640)
    settings.symlink_to(real)
    one_box.cli("install", "claude")
    values = json.loads(real.read_text())
    values["permissions"]["allow"].append("Read")
    real.write_text(json.dumps(values))
    one_box.cli("uninstall", "claude")
    assert json.loads(real.read_text()) == {"model": "a", "permissions": {"allow": ["Read"]}}
    assert (settings.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    "text", [b'{"model": "a",}', b"[]", b'{"permissions": {"allow": "Bash"}}', b"\xff{}"]
)
def test_broken_settings_are_refused_and_left_alone(one_box, settings, text):
    settings.write_bytes(text)
    assert str(settings) in one_box.cli("install", "claude", status=2).stderr
    assert [path.read_bytes() for path in settings.parent.iterdir()] == [text]


def test_an_agent_that_is_missing_is_refused(one_box, settings):
    assert "`codex` is not on PATH" in one_box.cli("install", "codex", status=1).stderr
    assert "`codex` is not on PATH" in one_box.cli("sessions", "new", "--agent", "codex", status=1).stderr


def test_settings_without_monitords_rules_are_not_rewritten(one_box, settings):
    one_box.cli("install", "claude")
    settings.write_text(text := '{ "enabledPlugins":null }')
    one_box.cli("doctor", status=1)
    one_box.cli("uninstall", "claude")
    assert [path.read_text() for path in settings.parent.iterdir()] == [text]


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        ("Bash(monitord sessions *)", "problem"),
        ("Bash(monitord:*)", "problem"),
        ("Bash(monitord sessions wake self *)", "problem"),
        ("mcp__plugin_monitord_monitord__workflow_*", "problem"),
        ("Bash(monitord sessions monitor start self *)", "problem"),
        ("Bash(monitord schedule *)", "problem"),
        ("Bash(monitord vault:*)", "problem"),
        ("mcp__plugin_monitord_monitord__start_monitor", "problem"),
        ("Bash(monitord sessions monitor start self --command 'make test')", "ok"),
        ("Bash(monitord vault save *)", "ok"),
        ("Bash(monitord schedule runs *)", "ok"),
        ("mcp__plugin_monitord_monitord__vault_read", "ok"),
    ],
)
def test_doctor_finds_a_projects_rule_that_allows_too_much(one_box, settings, rule, status):
    one_box.cli("install", "claude")
    (one_box.cwd / ".claude").mkdir()
    (one_box.cwd / ".claude/settings.local.json").write_text(json.dumps({"permissions": {"allow": [rule]}}))
    [found] = [each for each in one_box.json("doctor", status=1) if each["check"] == "rules"]
    assert found["status"] == status
    assert status == "ok" or "settings.local.json" in found["fix"]


@pytest.mark.parametrize("payload", ['{"session_id": "s"}', "", "not json", "[]"])
def test_a_hook_is_silent_and_starts_no_daemon(one_box, payload):
    done = one_box.cli("hook", "claude", input=payload)
    assert (done.stdout, done.stderr, one_box.state.exists()) == ("", "", False)


def test_a_hook_gives_up_on_a_daemon_that_does_not_answer(one_box):
    one_box.state.mkdir()
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(one_box.client.paths.socket())
        deaf.listen()
        assert one_box.cli("hook", "codex", input='{"session_id": "s"}').stderr == ""


@pytest.mark.anyio
async def test_each_allowed_tool_exists_runs_nothing_and_takes_no_command_path_or_session(state):
    """A new argument of one of these must be added here, by someone who has asked what an agent can do with it."""
    reviewed = {
        *("message", "in_seconds", "at", "limit", "id", "all", "timeout", "tail", "monitor", "type", "grep"),
        "key",  # It only keeps a repeated call from making a second wake.
        *("since", "name", "cron", "timezone", "every", "missed", "overlap", "paused", "after", "count"),
    }
    async with monitord.open_host(state, modules={"scheduler": monitord.ModuleConfig()}) as host:
        tools = host.core.operations.tools
        assert [name for name in SAFE_TOOLS if tools[name].runs_commands] == []
        assert {field for name in SAFE_TOOLS for field in tools[name].params.__struct_fields__} <= reviewed


@pytest.mark.anyio
async def test_the_skills_tool_calls_parse(state):
    found = re.findall(r"^\|[^|]*\| `(\w+)`[^|]*\| `(.*)` \|$", resource("SKILL.md"), re.MULTILINE)
    assert len(found) == 5
    async with monitord.open_host(state) as host:
        for name, arguments in found:
            host.core.operations.tools[name].parse(json.loads(arguments))


def test_the_skills_commands_parse():
    found = re.findall(r"(?:`|^    )monitord ([a-z][^`\n]*)", resource("SKILL.md"), re.MULTILINE)
    assert len(found) >= 5
    for argv in map(shlex.split, found):
        words, command = cli.find(argv)
        parse(command, argv[len(words) :])
