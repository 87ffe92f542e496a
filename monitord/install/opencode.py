"""opencode loads each file in its `plugins`. That one adds the MCP server, so its config is never edited."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from monitord.agents.opencode import Opencode, config_folder, shared_folder
from monitord.install.changes import Changes
from monitord.install.plugin import SAFE_TOOLS, SKILL, Finding, Installer, resource
from monitord.interpreter import python_argv


class OpencodeInstaller(Installer):
    name = "opencode"

    def __init__(self) -> None:
        self._home = Path(config_folder(os.environ))
        self._plugin = self._home / "plugins/monitord.js"
        self._skill = self._home / "skills" / SKILL

    def files(self) -> dict[Path, str]:
        setup = json.dumps({"monitord": python_argv(), "safeTools": [f"monitord_{it}" for it in SAFE_TOOLS]})
        return {
            self._plugin: resource("opencode.js").replace("SETUP = {}", f"SETUP = {setup}"),
            self._skill / "SKILL.md": resource("SKILL.md"),
        }

    def install(self, changes: Changes) -> None:
        self.write_files(changes)

    def uninstall(self, changes: Changes) -> None:
        changes.remove(self._plugin, self._home)
        changes.remove(self._skill, self._home)
        shared = Path(shared_folder(os.environ))
        changes.remove(shared, shared.parent)

    def findings(self) -> Iterator[Finding]:
        if os.environ.get("OPENCODE_PURE", "").lower() in ("1", "true"):
            yield Finding("hooks", "OPENCODE_PURE keeps the plugin from loading", "Unset OPENCODE_PURE.")
        else:
            yield Finding("hooks", "on")

    def has_stored_login(self, env: dict[str, str]) -> bool:
        # It has models that need no login, so only a key that its config names is certainly needed.
        return not list(Opencode().login_variables(env))
