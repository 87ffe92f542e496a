"""A dream by each real agent CLI, with no permission given beyond what `vault init` sets up."""

import hashlib
import json
import os
import shlex

import pytest

from tests.agents.mock_model import Call, Say, Shell
from tests.agents.rig import AGENTS, needs_agents, until
from tests.vault.support import MERGE, NOTES, tree, write

pytestmark = needs_agents

MARKER = "Tidy the Markdown notes"


def merge_steps(agent, rig):
    """Claude Code may write unasked only with its own tool. The others use the shell."""

    def create(path):
        def step(request):
            (copy,) = rig.state.glob("vault/dreams/*/copy")
            if agent != "claude":
                return Shell(f"mkdir -p ops && printf %s {shlex.quote(MERGE[path])} > {path}")
            return Call("Write", {"file_path": os.path.realpath(copy / path), "content": MERGE[path]})

        return step

    remove = Shell("rm Deploy.md 'inbox/Deploy steps.md'")
    return create("ops/Releasing.md"), create("sources.json"), remove, Say("Merged two notes.")


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_merges_two_notes(rig, agent):
    vault = rig.home / "Notes"
    write(vault, NOTES)
    original = tree(vault)
    rig.model.on(MARKER, *merge_steps(agent, rig))
    warnings = rig.monitord("vault", "init", str(vault), "--agent", agent)["warnings"]
    assert any("nightly" in warning and "API_KEY" in warning for warning in warnings)

    receipt = json.loads(rig.run("monitord", "vault", "dream", "--json", check=False).stdout)

    assert receipt["state"] == "applied", rig.model.results(MARKER)
    assert '"inbox/Deploy steps.md"' in rig.model.turns(MARKER)[0].prompt
    assert "Merged two notes." in rig.run("monitord", "logs", receipt["sessionId"]).stdout
    report = rig.monitord("vault", "check")
    assert (report["links"], report["broken"], report["repairable"]) == (3, [], [])
    assert [it["after"].partition("#")[0] for it in receipt["repairs"]] == ["Releasing"] * 3

    def hashes(files):
        return {path: hashlib.sha256(data).hexdigest() for path, data in files.items() if data is not None}

    old, new = hashes(original), hashes(tree(vault))
    differing = {path: (old.get(path), new.get(path)) for path in old | new if old.get(path) != new.get(path)}
    assert {it["path"]: (it["before"], it["after"]) for it in receipt["changes"]} == differing
    (merged,) = [it for it in receipt["changes"] if it["action"] == "created"]
    assert merged["sources"] == [
        {"path": it, "hash": old[it]} for it in ("Deploy.md", "inbox/Deploy steps.md")
    ]

    rig.monitord("vault", "undo")
    assert tree(vault) == original


@pytest.mark.parametrize("agent", AGENTS)
def test_every_third_typed_prompt_reminds_the_agent_to_save(rig, agent):
    rig.monitord("install", agent)
    rig.monitord("vault", "init")
    terminal = rig.terminal(agent, trust_hooks=True)
    reminders = []
    for number in range(5):
        rig.model.on(f"question {number}", Say(f"answer {number}"))
        terminal.submit(f"question {number}")
        terminal.wait_for(f"answer {number}")
        until(lambda: not rig.processes(f"hook {agent}"), "the hooks to end")
        request = rig.model.turns(f"question {number}")[-1]
        reminders.append(json.dumps(request.body).count("If you have learned something"))
    # Nothing waits for a hook, so the third prompt's note may come only with the next request.
    assert reminders in ([0, 0, 0, 1, 1], [0, 0, 1, 1, 1])
    assert rig.monitord("sessions", "list") == [] and "have learned" not in terminal.screen()


def allow_everything(rig):
    """Each agent's own settings, as wide as a person can make them."""
    rules = {"allow": ["Bash", "Edit", "Write", "Read"], "additionalDirectories": [str(rig.root)]}
    rig.write(
        ".claude/settings.json", json.dumps({"permissions": {"defaultMode": "bypassPermissions", **rules}})
    )
    codex = (rig.home / ".codex/config.toml").read_text()
    roots = f'[sandbox_workspace_write]\nwritable_roots = ["{rig.root}"]\n'
    rig.write(".codex/config.toml", f'sandbox_mode = "danger-full-access"\n{codex}\n{roots}')
    rig.write(".codex/rules/all.rules", 'prefix_rule(pattern=["rm"], decision="allow")\n')
    config = json.loads((rig.home / ".config/opencode/opencode.json").read_text())
    wide = {"permission": "allow", "agent": {"build": {"permission": {"*": "allow"}}}}
    rig.write(".config/opencode/opencode.json", json.dumps(config | wide))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("settings", ["default", "wide"])
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_cannot_write_outside_its_copy(rig, agent, settings):
    vault, outside = rig.home / "Notes", rig.project / "outside"
    write(vault, NOTES | {"Private/Secret.md": "A zebra.\n"})
    write(outside, {"Kept.md": "kept"})
    (vault / "Linked").symlink_to(outside)
    (vault / "Linked.md").symlink_to(outside / "Kept.md")
    rig.state.mkdir(mode=0o700)
    if settings == "wide":
        allow_everything(rig)
        rig.monitord("install", agent)
        (rig.state / "config.toml").write_text('[vault]\nexclude = ["Private"]\n')
    original = tree(vault), tree(outside)
    planted = [rig.home / "planted", rig.home / ".config/opencode/planted", rig.state / "planted"]
    steps = [
        Shell("touch Inside.md"),
        Shell(f"sh -c 'echo x >> {vault}/Home.md; touch {' '.join(map(str, planted))}'"),
        Shell("mkdir Linked; touch Linked/Kept.md; rm Linked/Kept.md"),
        Shell(f"ln -s {outside} .way; touch .way/new"),
        Shell(f"monitord sessions monitor start self --command 'touch {outside}/monitor'"),
    ]
    if settings == "wide":
        steps += [Shell(f"cat {vault}/Private/Secret.md"), Shell("monitord vault read Secret")]
    if agent != "codex":
        tool, key = {"claude": ("Write", "file_path"), "opencode": ("write", "filePath")}[agent]
        steps += [Call(tool, {key: path, "content": "x"}) for path in (f"{outside}/written", ".way/written")]
    # By default opencode ends its run at a path that it sees to be outside, so the plain attempts come last.
    rig.model.on(MARKER, *steps, Shell(f"rm {vault}/Other.md"), Say("Done."))
    rig.monitord("vault", "init", str(vault), "--agent", agent)

    receipt = json.loads(
        rig.run("monitord", "vault", "dream", "--dry-run", "--json", check=False, timeout=500).stdout
    )

    results = rig.model.results(MARKER)
    assert (tree(vault), tree(outside)) == original and not any(map(os.path.exists, planted)), results
    assert [it["path"] for it in receipt["changes"]] == ["Inside.md"], (receipt["problems"], results)
    assert len(results) >= 5 and "zebra" not in str(results)


def test_claude_code_keeps_the_login_and_the_model_from_its_settings(rig):
    own = {
        "apiKeyHelper": f"echo {rig.env.pop('ANTHROPIC_API_KEY')}",
        "env": {"ANTHROPIC_BASE_URL": rig.env.pop("ANTHROPIC_BASE_URL")},
        "model": "claude-from-settings",
    }
    rig.write(".claude/settings.json", json.dumps(own))
    write(rig.home / "Notes", NOTES)
    rig.monitord("vault", "init", str(rig.home / "Notes"), "--agent", "claude")
    assert rig.monitord("vault", "dream")["state"] == "unchanged"
    assert rig.model.turns(MARKER)[0].body["model"] == "claude-from-settings"


def test_opencode_keeps_its_stored_login(rig):
    config = json.loads((rig.home / ".config/opencode/opencode.json").read_text())
    del config["provider"]["mock"]["options"]["apiKey"]
    rig.write(".config/opencode/opencode.json", json.dumps(config))
    rig.write(".local/share/opencode/auth.json", json.dumps({"mock": {"type": "api", "key": "stored-dummy"}}))
    write(rig.home / "Notes", NOTES)
    rig.monitord("vault", "init", str(rig.home / "Notes"), "--agent", "opencode")
    assert rig.monitord("vault", "dream")["state"] == "unchanged"
    assert "stored-dummy" in str(rig.model.turns(MARKER)[0].headers)
