"""What every agent is given: the skill, the hooks, the MCP server, and what may run without approval."""

import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from monitord.install import launchers
from monitord.install.changes import Changes, holds
from monitord.interpreter import python_argv
from monitord.version import VERSION

SKILL = "wait-and-continue-later"

# No shell command is allowed in advance. An agent's rule matches a command's text, and what that text runs
# depends on PATH and other variables, which often point into the project that the agent can write.
# Version 0.1 allowed these, so they are taken out wherever it left them.
WITHDRAWN_COMMANDS = tuple(
    f"monitord sessions {words} self"
    for words in ("wake", "show", "queue list", "queue remove", "monitor list", "goal show", "goal clear")
)
# Each of these takes a shell command, so to allow one is to allow everything.
UNSAFE_COMMANDS = tuple(
    f"monitord {words}"
    for words in (
        *("sessions monitor start", "sessions goal set", "sessions new", "run"),
        *("schedule add", "schedule update", "workflow publish", "vault init"),
    )
)
UNSAFE_TOOLS = ("start_monitor", "set_goal", "workflow_run", "vault_dream")
# These take no command and no path, and touch only the calling session.
SAFE_TOOLS = (
    *("schedule_event", "send_message", "show_session", "list_queue", "remove_message", "retry_message"),
    *("list_monitors", "show_monitor", "wait_monitor", "stop_monitor", "read_log", "show_goal", "clear_goal"),
    *("schedule_create", "schedule_list", "schedule_update", "schedule_delete", "schedule_preview"),
)


class Finding(NamedTuple):
    check: str
    detail: str
    fix: str | None = None  # Set if it is a problem.
    minor: bool = False  # Delivery works in spite of it.


def resource(name: str) -> str:
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def as_json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"


def plugin_files(
    folder: Path, agent: str, server: dict[str, Any], events: tuple[str, ...]
) -> dict[Path, str]:
    """A plugin in the layout that Claude Code and Codex share."""
    program, *arguments = python_argv()
    about = "Continues this session when a command prints a line, at a time, or until a goal is met."
    # Were monitord removed, the hook would still succeed in silence.
    command = f"{shlex.join([*python_argv(), 'hook', agent])} 2>/dev/null || true"
    hooks = {event: [{"hooks": [{"type": "command", "command": command, "async": True}]}] for event in events}
    server = {"command": program, "args": [*arguments, "mcp", "--agent", agent], **server}
    return {
        folder / ".claude-plugin/plugin.json": as_json(
            {"name": "monitord", "version": VERSION, "description": about}
        ),
        folder / ".mcp.json": as_json({"mcpServers": {"monitord": server}}),
        folder / "hooks/hooks.json": as_json({"hooks": hooks}),
        folder / "skills" / SKILL / "SKILL.md": resource("SKILL.md"),
    }


class Installer(ABC):
    name: str
    after = "Sessions that are already open get this when they are next started."

    @abstractmethod
    def files(self) -> dict[Path, str]:
        """The files that are monitord's alone."""

    @abstractmethod
    def install(self, changes: Changes) -> None: ...

    @abstractmethod
    def uninstall(self, changes: Changes) -> None: ...

    @abstractmethod
    def findings(self) -> Iterator[Finding]:
        """How the agent's own settings treat an installed plugin."""

    @abstractmethod
    def has_stored_login(self, env: dict[str, str]) -> bool:
        """Whether it is logged in when it has only `env`."""

    def launchers(self) -> list[Path]:
        """The files in which the agent may find a command that starts monitord."""
        return list(self.files())

    def outdated(self) -> bool:
        """Whether an unsafe rule or command of version 0.1 is still there."""
        return any(map(launchers.is_outdated, self.launchers()))

    def withdraw(self, changes: Changes) -> None:
        """Take away what `outdated` finds. This adds nothing and runs nothing, so it is safe to do unasked."""
        for path in self.launchers():
            if path.name == "SKILL.md" and path.exists():
                changes.write(path, resource("SKILL.md"))
            launchers.isolate(path, changes)

    @property
    def reinstall(self) -> str:
        return f"Run `monitord install {self.name}`."

    def installed(self) -> bool:
        return any(path.exists() for path in self.files())

    def current(self) -> bool:
        return all(holds(path, text) for path, text in self.files().items())

    def write_files(self, changes: Changes) -> bool:
        return any([changes.write(path, text) for path, text in self.files().items()])  # noqa: C419
