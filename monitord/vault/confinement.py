"""Keeps a dream's runner from writing outside its copy, whatever the person's own settings allow it.

Claude Code and Codex can confine themselves, and are told to. They are not put in a sandbox as a whole, because
they renew a login by writing among their own settings. opencode has no sandbox, so it runs in monitord's. A
person's own command may need anything, so it loses only the right to change the vault.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from monitord.agents import codex, opencode
from monitord.agents.agent import user_folder
from monitord.errors import Refused
from monitord.paths import make_folder
from monitord.process.launch import Command
from monitord.process.sandbox import Sandbox, cannot_run, check_available, confine
from monitord.sessions.model import Json
from monitord.sessions.store import Setup
from monitord.vault.receipts import Store
from monitord.vault.settings import Vault

# What lets each agent edit the copy unattended, and the options with which a person chooses otherwise.
_EDITING = {
    "claude": ("--permission-mode=acceptEdits", r"--permission-mode|--dangerously-"),
    "codex": ("--sandbox=workspace-write", r"-s|--sandbox|--full-auto|--yolo|--dangerously-"),
}
# Those of Claude Code's settings that choose its login and its model. The first are shell commands.
_CLAUDE_HELPERS = ("apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh")
_CLAUDE_CHOICES = ("model", "modelOverrides", "effortLevel", "forceLoginMethod", "forceLoginOrgUUID")
_OPENCODE_IGNORES = ("node_modules", "package.json", "package-lock.json", "bun.lock", ".gitignore")
_WAY_OUT = "run `monitord vault init --no-sandbox` to dream with all your rights"


class Confinement:
    def __init__(self, vault: Vault, exclude: tuple[str, ...], state: Store, dream_id: str) -> None:
        self._vault, self._state = vault, state
        self._copy, self._scratch = state.copy(dream_id), state.scratch(dream_id)
        self._excluded = tuple(os.path.join(vault.dir, entry) for entry in exclude)

    def session(self, env: Mapping[str, str]) -> tuple[Setup, Mapping[str, str]]:
        """The setup and the environment of the dream's session."""
        assert self._vault.setup
        setup = replace(self._vault.setup, cwd=str(self._copy))
        if setup.runner not in _EDITING:
            return setup, env
        option, chosen = _EDITING[setup.runner]
        given = setup.options["agentArgs"]
        if any(re.match(chosen, word) for word in given):
            return setup, env
        if self._vault.no_sandbox:
            ours = [option]
        elif setup.runner == "claude":
            ours, env = _claude(env)
            ours.append(option)
        else:
            ours = self._codex(env)
            make_folder(str(self._scratch))  # A shell keeps here-documents in temporary files.
            env = {**env, "TMPDIR": str(self._scratch), "TMPPREFIX": f"{self._scratch}/zsh"}
        return replace(setup, options={**setup.options, "agentArgs": [*ours, *given]}), env

    def command(self, runner: str, command: Command) -> Command:
        if self._vault.no_sandbox or runner not in ("exec", "opencode"):
            return command
        try:
            check_available(_WAY_OUT)
        except Refused as refusal:
            return command if runner == "exec" else cannot_run(command, f"{refusal.cause} {refusal.fix}")
        if runner == "opencode":
            return self._opencode(command)
        # A vault may hold the state folder, and so the copy.
        writable = ("/", *[str(self._state.root.parent)] * self._state.root.is_relative_to(self._vault.dir))
        sandbox = Sandbox(
            writable=writable,
            read_only=(self._vault.dir,),
            unreadable=self._excluded,
            network=True,
            system_access=True,
        )
        return confine(command, sandbox)

    def _hidden(self, env: Mapping[str, str]) -> tuple[str, ...]:
        """The state folder and the vault's hidden folders hold old versions of excluded notes."""
        holds_home = Path(os.path.realpath(env.get("HOME", "/"))).is_relative_to(self._vault.dir)
        return (str(self._state.root.parent), *(self._excluded if holds_home else [self._vault.dir]))

    def _codex(self, env: Mapping[str, str]) -> list[str]:
        """A permission profile of the dream's own, and nothing that would run outside it."""
        paths = {":root": "read", **dict.fromkeys(self._hidden(env), "deny")}
        paths |= dict.fromkeys((str(self._copy), str(self._scratch)), "write")
        table = ", ".join(f'{json.dumps(path, ensure_ascii=False)} = "{it}"' for path, it in paths.items())
        servers = [name for name in codex.read_config(env).get("mcp_servers", ()) if "." not in name]
        return [
            f"--config=permissions.monitord-dream.filesystem={{{table}}}",
            '--config=default_permissions="monitord-dream"',
            '--config=approval_policy="never"',
            "--ignore-rules",
            *(f"--config=features.{feature}=false" for feature in ("hooks", "plugins", "apps")),
            *(f"--config=mcp_servers.{name}.enabled=false" for name in servers),
        ]

    def _opencode(self, command: Command) -> Command:
        """It gets folders of its own for what it stores, with links to the person's login and choice of model."""
        data = os.path.join(user_folder(command.env, "XDG_DATA_HOME", ".local", "share"), "opencode")
        state = os.path.join(user_folder(command.env, "XDG_STATE_HOME", ".local", "state"), "opencode")
        login = os.path.join(data, "auth.json")  # Writable, as a token that is renewed must not be lost.
        folders = {
            "XDG_DATA_HOME": self._scratch / "data",
            "XDG_STATE_HOME": self._scratch / "state",
            "XDG_CACHE_HOME": self._state.runner_cache,
            "TMPDIR": self._scratch / "tmp",
        }
        for folder in folders.values():
            make_folder(str(folder / "opencode"))
        for variable, target in (("XDG_DATA_HOME", login), ("XDG_STATE_HOME", f"{state}/model.json")):
            with suppress(FileExistsError):
                os.symlink(target, folders[variable] / "opencode" / os.path.basename(target))
        _prepare_opencode(command.env)
        env = {**command.env, **{variable: str(folder) for variable, folder in folders.items()}}
        env.pop("OPENCODE_DB", None)
        writable = (str(self._copy), str(self._scratch), str(self._state.runner_cache), login)
        sandbox = Sandbox(writable=writable, unreadable=self._hidden(command.env), network=True)
        return confine(command._replace(env=env), sandbox)


def _prepare_opencode(env: Mapping[str, str]) -> None:
    """Its first start puts a .gitignore in each folder of settings, and it exits if the folder is read-only."""
    with suppress(OSError):
        make_folder(opencode.config_folder(env))
    for folder in (
        opencode.config_folder(env),
        f"{env.get('HOME')}/.opencode",
        env.get("OPENCODE_CONFIG_DIR"),
    ):
        if folder:
            with suppress(OSError), open(os.path.join(folder, ".gitignore"), "x") as file:
                file.write("\n".join(_OPENCODE_IGNORES))


def warnings(vault: Vault) -> list[str]:
    runner = vault.setup and vault.setup.runner
    if not vault.no_sandbox and runner in ("exec", "opencode"):
        try:
            check_available(_WAY_OUT)
        except Refused as refusal:
            effect = (
                "Nothing keeps the command from changing the vault itself."
                if runner == "exec"
                else "Dreams fail."
            )
            return [f"{effect} {refusal.cause} {refusal.fix}"]
    return []


def _claude(env: Mapping[str, str]) -> tuple[list[str], Mapping[str, str]]:
    """--restricted ignores the person's settings, so the ones that grant nothing are passed on."""
    own: Json = {}
    with suppress(OSError, ValueError, TypeError):
        own = dict(
            json.loads(Path(user_folder(env, "CLAUDE_CONFIG_DIR", ".claude"), "settings.json").read_bytes())
        )
    settings = {key: own[key] for key in _CLAUDE_CHOICES if key in own}
    with suppress(KeyError, TypeError):
        settings["permissions"] = {"deny": own["permissions"]["deny"]}
    variables = {name: str(it) for name, it in own["env"].items()} if isinstance(own.get("env"), dict) else {}
    for key in filter(own.get, _CLAUDE_HELPERS):  # One may hold a key, and a session's arguments are stored.
        variables[name := f"DREAM_{key.upper()}"] = str(own[key])
        settings[key] = f'eval "${name}"'
    tools = "--tools=Read,Write,Edit,Glob,Grep,Bash"
    return ["--restricted", tools, "--strict-mcp-config", f"--settings={json.dumps(settings)}"], {
        **env,
        **variables,
    }
