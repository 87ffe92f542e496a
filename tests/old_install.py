"""Turns an install into what version 0.1 made."""

import json

COMMANDS = [
    f"monitord sessions {words} self"
    for words in ("wake", "show", "queue list", "queue remove", "monitor list", "goal show", "goal clear")
]
_FOLDERS = {
    "claude": [".claude/skills/monitord"],
    "codex": [".codex/monitord", ".codex/plugins/cache/monitord"],
    "opencode": [".config/opencode/plugins"],
}


def install_as_before(home, agent):
    for path in (path for folder in _FOLDERS[agent] for path in (home / folder).rglob("*") if path.is_file()):
        path.write_text(path.read_text().replace(" -I -m ", " -P -m ").replace('"-I"', '"-P"'))
    if agent == "codex":
        rules = [f'prefix_rule(pattern={json.dumps(each.split())}, decision="allow")\n' for each in COMMANDS]
        header = "# From `monitord install codex`. These run nothing, and touch only `self`.\n"
        (home / ".codex/rules").mkdir(exist_ok=True)
        (home / ".codex/rules/monitord.rules").write_text(header + "".join(rules))
    if agent == "claude":
        settings = json.loads((home / ".claude/settings.json").read_text())
        allowed = settings["permissions"]["allow"]
        allowed += [rule for each in COMMANDS if (rule := f"Bash({each} *)") not in allowed]
        settings.setdefault("sandbox", {})["excludedCommands"] = [f"{each} *" for each in COMMANDS]
        (home / ".claude/settings.json").write_text(json.dumps(settings))
