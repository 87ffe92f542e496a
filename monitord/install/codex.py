"""Codex installs a plugin from a marketplace, which may be a local folder."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from monitord.agents.codex import config_folder, read_config
from monitord.errors import Invalid, Refused
from monitord.install.changes import Changes, find_program, run
from monitord.install.launchers import is_outdated
from monitord.install.plugin import (
    SAFE_TOOLS,
    UNSAFE_COMMANDS,
    WITHDRAWN_COMMANDS,
    Finding,
    Installer,
    as_json,
    plugin_files,
)

_PLUGIN = "monitord@monitord"
# Codex gives an MCP server only a few variables unless it is told of more.
_VARIABLES = (
    *("MONITORD_HOME", "MONITORD_SESSION_ID", "MONITORD_MESSAGE_ID", "MONITORD_CONVERSATION_ID"),
    *("CODEX_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"),
)
# monitord's tables in config.toml, as Codex writes them.
_HEADERS = rf'hooks\.state\."{_PLUGIN}:[^"\n]*"|plugins\."{_PLUGIN}"(?:\.[^\]\n]*)?|marketplaces\.monitord'
_TABLES = rf"(?m)(?:\r?\n)?^\[(?:{_HEADERS})\]\r?\n(?:\w+ = .*\n?)*"
_WITHDRAWN_LINES = (
    "# From `monitord install codex`. These run nothing, and touch only `self`.",
    *(f'prefix_rule(pattern={json.dumps(each.split())}, decision="allow")' for each in WITHDRAWN_COMMANDS),
)


class CodexInstaller(Installer):
    name = "codex"
    after = f"{Installer.after} Codex will ask whether to trust the hooks; messages arrive either way."

    def __init__(self) -> None:
        self._home = Path(config_folder(os.environ)).absolute()
        self._marketplace = self._home / "monitord"
        self._cache = self._home / "plugins/cache/monitord"
        self._rules = self._home / "rules/monitord.rules"  # Only version 0.1 wrote this.
        self._config = self._home / "config.toml"

    def files(self) -> dict[Path, str]:
        server = {
            "env_vars": _VARIABLES,
            "startup_timeout_sec": 60,  # Every wake needs this server, and a busy machine is slow to start it.
            "default_tools_approval_mode": "prompt",
            "tools": {tool: {"approval_mode": "approve"} for tool in SAFE_TOOLS},
        }
        listing = {
            "name": "monitord",
            "owner": {"name": "monitord"},
            "plugins": [{"name": "monitord", "source": "./plugin"}],
        }
        return {
            **plugin_files(self._marketplace / "plugin", self.name, server, ("UserPromptSubmit", "Stop")),
            self._marketplace / ".claude-plugin/marketplace.json": as_json(listing),
        }

    def launchers(self) -> list[Path]:
        """Codex runs its own copy of the plugin."""
        return [*super().launchers(), *filter(Path.is_file, self._cache.rglob("*"))]

    def _rule_lines(self) -> list[str]:
        return (
            os.fsdecode(self._rules.read_bytes()).splitlines(keepends=True) if self._rules.is_file() else []
        )

    def outdated(self) -> bool:
        return any(line.strip() in _WITHDRAWN_LINES for line in self._rule_lines()) or super().outdated()

    def _remove_withdrawn(self, changes: Changes) -> None:
        """Lines that the person has added stay, since they may forbid something."""
        kept = "".join(line for line in self._rule_lines() if line.strip() not in _WITHDRAWN_LINES)
        if kept.strip():
            changes.write(self._rules, kept, "allow no shell command")
        else:
            changes.remove(self._rules, self._home)

    def withdraw(self, changes: Changes) -> None:
        self._remove_withdrawn(changes)
        super().withdraw(changes)

    def _read_config(self) -> dict[str, Any]:
        try:
            return (
                tomllib.loads(self._config.read_bytes().decode("utf-8-sig")) if self._config.exists() else {}
            )
        except ValueError as error:
            raise Invalid(f"{self._config} is not TOML: {error}.", "Mend it, then run this again.") from None

    def install(self, changes: Changes) -> None:
        if not find_program("codex"):
            raise Refused(
                "The only `codex` on PATH is in this project, where an agent could have replaced it.",
                "Install Codex outside your projects.",
            )
        config = self._read_config()
        self._remove_withdrawn(changes)
        changed = self.write_files(changes) or any(map(is_outdated, self.launchers()))
        if "monitord" not in config.get("marketplaces", ()):
            changes.run("codex", "plugin", "marketplace", "add", str(self._marketplace))
        if changed or _PLUGIN not in config.get("plugins", ()):
            changes.run("codex", "plugin", "add", _PLUGIN)

    def uninstall(self, changes: Changes) -> None:
        config, has_codex = self._read_config(), find_program("codex")
        plugin, marketplace = (
            _PLUGIN in config.get("plugins", ()),
            "monitord" in config.get("marketplaces", ()),
        )
        if plugin and has_codex:
            changes.run("codex", "plugin", "remove", _PLUGIN)
        if marketplace and has_codex:
            changes.run("codex", "plugin", "marketplace", "remove", "monitord")
        # A marketplace that is listed but gone would make every `codex plugin` command fail.
        if self._hooks_trusted() or ((plugin or marketplace) and not has_codex):
            text = re.sub(_TABLES, "", os.fsdecode(self._config.read_bytes()))
            text = re.sub(r"(?m)(?:\r?\n)?^\[hooks\.state\]\r?\n(?=\s*(?:\[|\Z))", "", text)
            with suppress(ValueError):
                tomllib.loads(text.removeprefix("\ufeff"))
                changes.write(self._config, text, "remove monitord's tables")
        if changes.made and self._config.is_file() and not self._config.stat().st_size:
            changes.remove(self._config, self._home)
        for path in (self._cache, self._home / "plugins/data/monitord-monitord"):
            changes.remove(path, self._home)
        changes.remove(self._rules, self._home)
        changes.remove(self._marketplace, self._home)

    def _hooks_trusted(self) -> bool:
        trusted = read_config(os.environ).get("hooks", {}).get("state", ())
        return any(name.startswith(f"{_PLUGIN}:") for name in trusted)

    def _allows(self, command: str) -> bool:
        files = [
            word for path in sorted(self._rules.parent.glob("*.rules")) for word in ("--rules", str(path))
        ]
        if not files:
            return False
        with suppress(ValueError):
            verdict = json.loads(run(["codex", "execpolicy", "check", *files, "--", *command.split()]).stdout)
            return bool(verdict.get("decision") == "allow")
        return False

    def findings(self) -> Iterator[Finding]:
        try:
            plugin = self._read_config().get("plugins", {}).get(_PLUGIN)
        except Invalid as error:
            yield Finding("settings", error.cause, error.fix)
            return
        if not plugin or not plugin.get("enabled", True):
            yield Finding("hooks", "the plugin is not enabled", f"Run `codex plugin add {_PLUGIN}`.")
        elif not self._hooks_trusted():
            why = (
                "they are not trusted yet, so a typed turn is noticed only while there is a goal or a message"
            )
            yield Finding("hooks", why, "Start codex, and trust them under /hooks.", minor=True)
        else:
            yield Finding("hooks", "trusted")
        options = {"start": "self --command true", "set": "self --check true", "run": "-- true"}
        wide = (it for it in UNSAFE_COMMANDS if self._allows(f"{it} {options.get(it.split()[-1], '')}"))
        if found := next(wide, None):
            why = f"a rule allows `{found}`, which lets any command out of the sandbox"
            yield Finding("rules", why, f"Remove that rule from {self._rules.parent}.")
        else:
            yield Finding("rules", "the tools for wakes are allowed; commands need approval")

    def has_stored_login(self, env: dict[str, str]) -> bool:
        config = read_config(env)
        name = config.get("model_provider", "openai")
        provider = config.get("model_providers", {}).get(name, {})
        if "env_key" in provider:
            return False
        needs_one = name == "openai" or provider.get("requires_openai_auth")
        return not needs_one or run(["codex", "login", "status"], env).returncode == 0
