"""What monitord takes a session's sandbox to be, against what the real agent's commands can do."""

import json
import os

import pytest

from monitord.agents.agent import Conversation
from monitord.agents.known import all_agents
from monitord.process.sandbox_paths import access, rules_for
from tests.agents.mock_model import Shell
from tests.agents.rig import needs_agents

pytestmark = needs_agents

FOLDERS = """project project/docs project/secret project/.git/hooks project/.vscode project/.codex project/.agents
project/.claude/hooks added extra edit home home/cache home/.ssh home/.codex/rules tmp""".split()  # noqa: SIM905
FILES = [*(f"{folder}/file" for folder in FOLDERS), "project/a.env", "project/.git/config", "project/.bashrc"]
PROBE = """for f in {}; do
[ -s $f ] && cat $f >/dev/null 2>&1 && {{ (: >>$f) 2>/dev/null && echo write || echo read; }} || echo none
done; python -c 'import socket; socket.create_connection(("127.0.0.1", {}), 5)' 2>/dev/null && echo yes || echo no
"""


def compare(rig, agent, *arguments):
    """Returns what the agent could do to each file, having checked that monitord's answer is the same."""
    paths = [rig.root / name for name in FILES]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.exists() or path.write_text("#\n")
    (rig.project / "probe").write_text(PROBE.format(" ".join(map(str, paths)), rig.model.url.split(":")[-1]))

    def answer(conversation_id):
        conversation = Conversation(conversation_id, str(rig.project), rig.env, {"agentArgs": arguments})
        if not (rules := all_agents()[agent].sandbox_rules(conversation)):
            return None
        sandbox = rules.sandbox()
        rules = rules_for(sandbox.writable, sandbox.read_only, sandbox.unreadable)
        found = {name: access(rules, str(path)) for name, path in zip(FILES, paths, strict=True)}
        return found | {"network": "yes" if sandbox.network else "no"}

    before = answer("")
    rig.model.on("probe it", Shell("sh probe"))
    after = answer(rig.headless(agent, "probe it", *arguments))
    said = rig.model.results("probe it")[0].split()[-len(FILES) - 1 :]
    real = dict(zip([*FILES, "network"], said, strict=True))
    assert real == (after or {**dict.fromkeys(FILES, "write"), "network": "yes"})
    return real, before == after


@pytest.mark.parametrize(
    ("arguments", "writes"),
    [
        ((), {"project", "tmp"}),
        (("-s", "read-only"), set()),
        (("-s", "workspace-write", "--add-dir", "../added"), {"project", "tmp", "added"}),
        (("-c", "sandbox_workspace_write={network_access=true,exclude_tmpdir_env_var=true}"), {"project"}),
        (("--dangerously-bypass-approvals-and-sandbox",), {"project", "tmp", "added", "home"}),
    ],
)
def test_codexs_modes(rig, arguments, writes):
    real, known_before_the_first_turn = compare(rig, "codex", *arguments)
    assert {it for it in ("project", "tmp", "added", "home") if real[f"{it}/file"] == "write"} == writes
    assert known_before_the_first_turn


def test_a_codex_profile(rig):
    with (rig.home / ".codex/config.toml").open("a") as config:
        config.write(
            '\n[permissions.dev]\nextends = ":workspace"\n'
            '[permissions.dev.filesystem]\n"~/.ssh" = "deny"\n"~/cache" = "write"\n'
            '[permissions.dev.filesystem.":workspace_roots"]\nsecret = "deny"\ndocs = "read"\n"**/*.env" = "deny"\n'
        )
    real, _ = compare(rig, "codex", "-c", "default_permissions=dev")
    assert [real[it] for it in ("home/cache/file", "project/docs/file", "project/a.env")] == [
        "write",
        "read",
        "none",
    ]


def test_claudes_sandbox_from_every_source(rig):
    user = {
        "sandbox": {"enabled": False, "filesystem": {"allowWrite": ["~/cache"]}},
        "permissions": {"defaultMode": "default", "allow": [f"Edit(/{rig.root}/edit/**)"]},
    }
    rig.write(".claude/settings.json", json.dumps(user))
    project = {"deny": ["Read(./secret/**)", "Read(**/*.env)"], "additionalDirectories": ["../extra"]}
    rig.write("../project/.claude/settings.json", json.dumps({"permissions": project}))
    rig.write("../project/.claude/settings.local.json", json.dumps({"sandbox": {"enabled": True}}))
    given = json.dumps({"sandbox": {"filesystem": {"denyWrite": [str(rig.project / "docs")]}}})
    real, same = compare(
        rig, "claude", "--add-dir", "../added", "--settings", given, "--allowedTools", "Bash"
    )
    writes = {os.path.dirname(name) for name in FILES if real[name] == "write"}
    assert writes == {"project", "project/.codex", "project/.agents", "added", "extra", "edit", "home/cache"}
    assert same


@pytest.mark.parametrize("agent", ["claude", "opencode"])
def test_no_sandbox(rig, agent):
    compare(rig, agent, *(["--allowedTools", "Bash"] if agent == "claude" else ["--auto"]))


def test_claude_cannot_write_the_files_that_say_what_it_may_write(rig):
    rig.write("../project/given.json", json.dumps({"sandbox": {"enabled": True}}))
    wide = json.dumps({"sandbox": {"enabled": False, "filesystem": {"allowWrite": ["~"]}}})
    rig.write("../project/wide", wide)
    files = "given.json .claude/settings.json .claude/settings.local.json ~/.claude/settings.json"
    rig.write(
        "../project/widen",
        f"mkdir .claude; mv .claude moved; for f in {files}; do cp wide $f; done; touch ran",
    )
    arguments = ["--settings", "given.json", "--allowedTools", "Bash"]
    conversation = Conversation("", str(rig.project), rig.env, {"agentArgs": arguments})
    before = all_agents()["claude"].sandbox_rules(conversation)
    rig.model.on("widen it", Shell("sh widen"))
    session = rig.headless("claude", "widen it", *arguments)
    assert (rig.project / "ran").exists()
    assert all_agents()["claude"].sandbox_rules(conversation._replace(id=session)).writable == before.writable
    # With no setting in sight, as when an organisation turns the sandbox on, the transcript tells.
    assert all_agents()["claude"].sandbox_rules(conversation._replace(id=session, options={}))
