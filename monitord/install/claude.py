"""Claude Code loads a plugin from a folder in its `skills`. Only the person's settings can hold rules."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from monitord.agents.claude import config_folder
from monitord.errors import Invalid, MonitordError
from monitord.install.changes import Changes, check_writable, run
from monitord.install.plugin import (
    SAFE_TOOLS,
    UNSAFE_COMMANDS,
    UNSAFE_TOOLS,
    WITHDRAWN_COMMANDS,
    Finding,
    Installer,
    as_json,
    plugin_files,
)
from monitord.text import printable

_SERVER = "mcp__plugin_monitord_monitord"
_ALLOW, _UNSANDBOXED = ("permissions", "allow"), ("sandbox", "excludedCommands")
_TOOL_RULES = [f"{_SERVER}__{tool}" for tool in SAFE_TOOLS]
_WITHDRAWN = {
    _ALLOW: [f"Bash({command} *)" for command in WITHDRAWN_COMMANDS],
    _UNSANDBOXED: [f"{command} *" for command in WITHDRAWN_COMMANDS],
}


def _is_too_wide(rule: str) -> bool:
    """Whether a rule about monitord lets the agent choose a command to run."""
    if any(rule in rules for rules in _WITHDRAWN.values()):
        return True
    if rule.startswith(_SERVER):
        return rule == _SERVER or any(fnmatchcase(f"{_SERVER}__{tool}", rule) for tool in UNSAFE_TOOLS)
    found = re.match(r"(?:Bash\()?(monitord\b[^*]*?):?\*", rule)
    return found is not None and any(
        f"{command} ".startswith(found[1]) or found[1].startswith(f"{command} ")
        for command in UNSAFE_COMMANDS
    )


class Settings:
    """The person's settings.json, written back in their own style."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
            self.values: dict[str, Any] = json.loads(self._text) if self._text.strip() else {}
        except ValueError as error:
            raise Invalid(f"{path} is not JSON: {error}.", "Mend it, then run this again.") from None
        for section, key in (_ALLOW, _UNSANDBOXED):
            parent = self.values.get(section, {}) if isinstance(self.values, dict) else None
            if not isinstance(parent, dict) or not isinstance(parent.get(key, []), list):
                raise Invalid(f"{path}: {section}.{key} is not a list.", "Mend it, then run this again.")

    def rules(self, section: str, key: str) -> list[str]:
        return list(self.values.get(section, {}).get(key, []))

    def remove(self, section: str, key: str, rules: list[str], before: list[str]) -> bool:
        """Take out `rules`, and what that leaves empty, except what is named in `before`. True if any was there."""
        have = self.rules(section, key)
        kept = [rule for rule in have if rule not in rules or rule in before]
        if kept == have:
            return False
        self.values[section][key] = kept
        if not kept and key not in before:
            del self.values[section][key]
        if not self.values[section] and section not in before:
            del self.values[section]
        return True

    def text(self) -> str:
        indent = re.search(r"\n([ \t]+)", self._text)
        one_line = self._text.strip() not in ("", "{}") and "\n" not in self._text.strip()
        text = json.dumps(
            self.values, indent=None if one_line else indent[1] if indent else 2, ensure_ascii=False
        )
        text = printable(text)  # Half an emoji can be spelt only as an escape.
        text += "\n" if not self._text or self._text.endswith("\n") else ""
        return text.replace("\n", "\r\n") if "\r\n" in self._text else text


class ClaudeInstaller(Installer):
    name = "claude"

    def __init__(self) -> None:
        self._home = Path(config_folder(os.environ))
        self._plugin = self._home / "skills/monitord"
        self._settings = self._home / "settings.json"
        # What the settings had before, of all that install puts there, so that uninstall leaves just that.
        self._receipt = self._plugin / "before.json"

    def files(self) -> dict[Path, str]:
        return plugin_files(
            self._plugin, self.name, {}, ("SessionStart", "UserPromptSubmit", "Stop", "StopFailure")
        )

    def _before(self) -> list[str]:
        with suppress(FileNotFoundError, ValueError):
            return list(json.loads(self._receipt.read_bytes()))
        return []

    def _remove_withdrawn(self, settings: Settings) -> bool:
        """A whole set is monitord's even without the plugin, as in settings copied from another machine."""
        whole = any(all(it in settings.rules(*where) for it in rules) for where, rules in _WITHDRAWN.items())
        if not whole and not super().outdated():
            return False
        removed = [settings.remove(*where, rules, self._before()) for where, rules in _WITHDRAWN.items()]
        return any(removed)

    def outdated(self) -> bool:
        with suppress(Invalid):
            if self._remove_withdrawn(Settings(self._settings)):
                return True
        return super().outdated()

    def withdraw(self, changes: Changes) -> None:
        if self._remove_withdrawn(settings := Settings(self._settings)):
            changes.write(settings.path, settings.text(), "allow no shell command")
        super().withdraw(changes)

    def install(self, changes: Changes) -> None:
        settings, (section, key) = Settings(self._settings), _ALLOW
        removed, have = self._remove_withdrawn(settings), settings.rules(section, key)
        there = {
            "settings.json": settings.path.exists(),
            section: section in settings.values,
            key: key in settings.values.get(section, ()),
            **{rule: rule in have for rule in _TOOL_RULES},
        }
        missing = [rule for rule in _TOOL_RULES if rule not in have]
        settings.values.setdefault(section, {})[key] = have + missing
        if missing or removed:
            check_writable(settings.path)  # Before anything else, so that a refusal leaves nothing.
        if not self._receipt.exists():
            changes.write(self._receipt, as_json([name for name, found in there.items() if found]))
        if missing or removed:
            changes.write(settings.path, settings.text(), "allow the tools that run nothing, and no command")
        self.write_files(changes)

    def uninstall(self, changes: Changes) -> None:
        if self._settings.exists() and (self._receipt.exists() or self.outdated()):
            settings, before = Settings(self._settings), self._before()
            removed = self._remove_withdrawn(settings) | settings.remove(*_ALLOW, _TOOL_RULES, before)
            if not settings.values and self._receipt.exists() and "settings.json" not in before:
                changes.remove(settings.path, self._home)
            elif removed:
                changes.write(settings.path, settings.text(), "remove monitord's rules")
        changes.remove(self._home / "plugins/data/monitord-skills-dir", self._home)
        changes.remove(self._plugin, self._home)

    def findings(self) -> Iterator[Finding]:
        try:
            settings = Settings(self._settings)
        except MonitordError as error:
            yield Finding("settings", error.cause, error.fix)
            return
        values, path = settings.values, settings.path
        if (
            isinstance(plugins := values.get("enabledPlugins"), dict)
            and plugins.get("monitord@skills-dir") is False
        ):
            yield Finding(
                "hooks", "the plugin is disabled", "Run `claude plugin enable monitord@skills-dir`."
            )
        elif values.get("disableAllHooks"):
            why = "they are off, so a session that bypasses permissions asks before each message"
            yield Finding("hooks", why, f"Remove disableAllHooks from {path}.", minor=True)
        else:
            yield Finding("hooks", "on")
        if (inbound := values.get("crossSessionInbound")) in ("hold", "refuse"):
            why = f"crossSessionInbound is {inbound!r}, so an open terminal is not woken"
            yield Finding("inbox", why, f"Remove crossSessionInbound from {path}.")
        yield self._rules(settings)

    def _rules(self, settings: Settings) -> Finding:
        # Claude Code's own prompt offers to allow `monitord sessions *`, and stores that in the project.
        for path in (settings.path, *Path.cwd().glob(".claude/settings*.json")):
            with suppress(MonitordError):
                found = Settings(path)
                for rule in (rule for where in (_ALLOW, _UNSANDBOXED) for rule in found.rules(*where)):
                    if _is_too_wide(str(rule)):
                        return Finding(
                            "rules", f"{rule} lets the agent run any command", f"Remove it from {path}."
                        )
        if any(rule not in settings.rules(*_ALLOW) for rule in _TOOL_RULES):
            return Finding("rules", "a wake needs approval, which a headless turn cannot get", self.reinstall)
        return Finding("rules", "the tools for wakes are allowed; commands need approval")

    def has_stored_login(self, env: dict[str, str]) -> bool:
        return run(["claude", "auth", "status"], env).returncode == 0
