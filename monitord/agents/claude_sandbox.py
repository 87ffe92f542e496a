"""What Claude Code's sandbox lets a command do, from the settings that Claude Code itself reads.

That sandbox keeps every one of these files read-only, so a session cannot widen the answer.
"""

import glob
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from monitord import programs
from monitord.agents import processes
from monitord.agents.agent import Conversation
from monitord.agents.sandboxes import SandboxRules, has_wildcard, is_within
from monitord.sessions.model import Json

_MANAGED = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
_OPTIONS = {
    **dict.fromkeys(("--settings", "--setting-sources", "--agents", "--plugin-dir"), "1"),
    **dict.fromkeys(("--add-dir", "--mcp-config", "--disallowedTools", "--disallowed-tools"), "+"),
    "--restricted": "0",
}
# Claude Code protects a growing list of files in .claude and .git, so both are protected whole.
_PROTECTED = (".claude", ".git", ".mcp.json", ".vscode", ".idea")
_STARTUP_FILES = (
    *(".bashrc", ".bash_profile", ".zshrc", ".zprofile", ".profile"),
    *(".gitconfig", ".gitmodules", ".ripgreprc"),
)
_CREDENTIALS = (
    *(".ssh", ".aws", ".config/gcloud", ".azure", ".okta", ".vault-token", ".gnupg"),
    *(".terraform.d/credentials.tfrc.json", ".terraformrc"),
)
_OWN_SECRETS = (".credentials.json", ".device-keys.json", "daemon", "file-history", "ide")


class _Source(NamedTuple):
    settings: Json
    root: str  # Where its relative paths start.
    in_project: bool = False

    def get(self, *keys: str) -> Any:
        value: Any = self.settings
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def strings(self, *keys: str) -> list[str]:
        found = self.get(*keys)
        return (
            [it for it in found if isinstance(it, str) and "\0" not in it] if isinstance(found, list) else []
        )


def _read(path: str) -> Json:
    with suppress(OSError, ValueError, TypeError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig") as file:
                return dict(orjson.loads(file.read()))
    return {}


class Settings:
    """Those of one session."""

    def __init__(self, conversation: Conversation, config_folder: str) -> None:
        self._cwd, self._env, self._config = conversation.cwd, conversation.env, config_folder
        self._home = self._env.get("HOME") or os.path.expanduser("~")
        self._options = processes.options(["claude", *conversation.arguments], _OPTIONS)
        self._sources = list(self._read_sources())

    def _given(self, *names: str) -> list[str]:
        return [value for name, *values in self._options if name in names for value in values]

    def _read_sources(self) -> Iterator[_Source]:
        """A later one overrides an earlier one."""
        chosen = ["user,project,local", *self._given("--setting-sources")][-1]
        chosen = "" if ["--restricted"] in self._options else chosen
        if "user" in chosen:
            yield _Source(_read(f"{self._config}/settings.json"), self._config)
        if "project" in chosen:
            yield _Source(_read(f"{self._cwd}/.claude/settings.json"), self._cwd, in_project=True)
        if "local" in chosen:
            for folder in reversed(programs.project_folders(self._cwd, self._home) or [self._cwd]):
                yield _Source(_read(f"{folder}/.claude/settings.local.json"), folder, in_project=True)
        for given in self._given("--settings")[-1:]:
            if not given.lstrip().startswith("{"):
                path = self._path(given, self._cwd)
                yield _Source(_read(path), os.path.dirname(path))
                continue
            with suppress(ValueError):
                yield _Source(orjson.loads(given), self._cwd)
        for path in (f"{_MANAGED}/managed-settings.json", *sorted(glob.glob(f"{_MANAGED}/*.d/*.json"))):
            yield _Source(_read(path), self._cwd)

    def _last(self, *keys: str, from_project: bool = True) -> Any:
        values = [it.get(*keys) for it in self._sources if from_project or not it.in_project]
        return next((value for value in reversed(values) if value is not None), None)

    @property
    def enable_sandbox(self) -> bool:
        return self._last("sandbox", "enabled") is True

    def _path(self, text: str, root: str) -> str:
        text = self._home + text[1:] if text == "~" or text.startswith("~/") else text
        return os.path.normpath("/" + os.path.join(root, text.removesuffix("/**")).lstrip("/"))

    def _listed(self, key: str) -> list[str]:
        return [
            self._path(text, source.root)
            for source in self._sources
            for text in source.strings("sandbox", "filesystem", key)
        ]

    def _in_rules(self, decision: str, tool: str) -> list[str]:
        """The paths in rules such as `Edit(/src/**)`, where one slash means the source's root and two the disk's."""
        rules = [(rule, it.root) for it in self._sources for rule in it.strings("permissions", decision)]
        if decision == "deny":
            rules += [(rule, self._cwd) for rule in self._given("--disallowedTools", "--disallowed-tools")]
        return [
            self._path(text[1:], root) if text.startswith("/") else self._path(text, self._cwd)
            for rule, root in rules
            for text in re.findall(rf"\b{tool}\((.+?)\)(?:$|[ ,])", rule)
        ]

    def rules(self) -> SandboxRules:
        domains = {
            key: [name for it in self._sources for name in it.strings("sandbox", "network", key)]
            for key in ("allowedDomains", "deniedDomains")
        }
        network = "*" in domains["allowedDomains"] and not domains["deniedDomains"]
        if self._last("sandbox", "filesystem", "disabled", from_project=False) is True:
            return SandboxRules(writable=["/"], network=network)
        added = [name for it in self._sources for name in it.strings("permissions", "additionalDirectories")]
        folders = [self._cwd, *(self._path(name, self._cwd) for name in [*added, *self._given("--add-dir")])]
        temporary = self._env.get("CLAUDE_CODE_TMPDIR") or self._env.get("TMPDIR") or "/tmp"
        temporary = self._path(f"{temporary}/claude-{os.getuid()}", "/")
        allowed = [*self._listed("allowWrite"), *self._in_rules("allow", "Edit")]
        denied = [*self._listed("denyWrite"), *self._in_rules("deny", "Edit")]
        writable = [*folders, temporary, *(path for path in allowed if not has_wildcard(path))]
        return SandboxRules(
            writable=[path for path in writable if not any(is_within(path, outer) for outer in denied)],
            read_only=[*denied, *self._protected(folders), f"{temporary}/plugin-tool-staging"],
            unreadable=[*self._listed("denyRead"), *self._in_rules("deny", "Read"), *self._credentials()],
            readable=[*self._listed("allowRead"), f"{self._home}/.ssh/known_hosts"],
            network=network,
        )

    def _protected(self, folders: list[str]) -> Iterator[str]:
        yield from (self._config, f"{self._home}/.claude.json", _MANAGED)
        for given in self._given("--settings", "--agents", "--plugin-dir", "--mcp-config"):
            if not given.lstrip().startswith("{"):
                yield self._path(given, self._cwd)
        for folder in [*folders, *programs.project_folders(self._cwd, self._home)]:
            yield from (f"{folder}/{name}" for name in _PROTECTED)
            # Elsewhere than at home nothing reads a new one, so these need no placeholder.
            paths = (f"{folder}/{name}" for name in _STARTUP_FILES)
            yield from (path for path in paths if folder == self._home or os.path.isfile(path))
        for depth in ("*", "*/*"):
            yield from (f"{self._cwd}/{depth}/{name}" for name in (".git", ".claude"))

    def _credentials(self) -> Iterator[str]:
        yield from (f"{self._config}/{name}" for name in _OWN_SECRETS)
        if self._last("sandbox", "credentials", "preset", from_project=False) != "none":
            opened = self._listed("allowRead")
            yield from (path for name in _CREDENTIALS if (path := f"{self._home}/{name}") not in opened)
        for source in self._sources:
            files = source.get("sandbox", "credentials", "files")
            for entry in files if isinstance(files, list) else ():
                if isinstance(entry, dict) and isinstance(entry.get("path"), str):
                    yield self._path(entry["path"], source.root)
