"""`install` and `uninstall`, for an agent and for the user service that goes with it."""

import shutil
from pathlib import Path

from monitord.errors import Refused
from monitord.install import location, service
from monitord.install.changes import Changes
from monitord.install.claude import ClaudeInstaller
from monitord.install.codex import CodexInstaller
from monitord.install.opencode import OpencodeInstaller
from monitord.install.plugin import Installer
from monitord.paths import Paths
from monitord.sessions.model import Json


def installers() -> dict[str, Installer]:
    return {each.name: each for each in (ClaudeInstaller(), CodexInstaller(), OpencodeInstaller())}


def _came_with_an_agent() -> Path:
    """While this file exists, the service goes with the last agent. One that was asked for by name stays."""
    return Path(Paths().join("service-for-agents"))


def _result(target: str, changes: Changes, hints: list[str]) -> Json:
    return {"target": target, "dryRun": changes.dry_run, "changes": changes.made, "hints": hints}


def install(target: str, dry_run: bool) -> Json:
    changes, hints, marker = Changes(dry_run), list[str](), _came_with_an_agent()
    if (place := location.finding()).fix:
        if not place.minor:
            raise Refused(f"{place.detail}.", place.fix)
        hints.append(f"{place.detail}. {place.fix}")
    if target == "service":
        changes.made += service.install(dry_run)
        if not dry_run:
            marker.unlink(missing_ok=True)
    else:
        hints += _install_agent(target, changes)
        if service.available():
            had_service = service.installed()
            try:
                changes.made += service.install(dry_run)
            except Refused as error:
                hints.append(f"The user service could not be installed. {error.cause}")
            if service.installed() and not had_service:
                Paths().create()
                marker.touch(0o600)
    if not dry_run:
        hints += [f"The user service: {each.detail}. {each.fix}" for each in service.findings() if each.fix]
    return _result(target, changes, hints)


def _install_agent(name: str, changes: Changes) -> list[str]:
    if not shutil.which(name):
        raise Refused(f"`{name}` is not on PATH.", "Install it first, or add its folder to PATH.")
    installer = installers()[name]
    installer.install(changes)
    hints = [installer.after] if changes.made and not changes.dry_run else []
    if not shutil.which("monitord"):
        hints.append(
            "`monitord` is not on PATH, so the agent has only its MCP tools. Add its folder to PATH."
        )
    return hints


def uninstall(target: str, dry_run: bool) -> Json:
    changes, others, marker = Changes(dry_run), installers(), _came_with_an_agent()
    if target != "service":
        others.pop(target).uninstall(changes)
    if target == "service" or (marker.exists() and not any(each.installed() for each in others.values())):
        changes.made += service.uninstall(dry_run)
        if not dry_run:
            marker.unlink(missing_ok=True)
    return _result(target, changes, [])
