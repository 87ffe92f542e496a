"""Checks all that a later turn depends on, and names the fix for each problem."""

import os
import re
import shutil
from collections.abc import Iterator

from monitord.agents.agent import Agent
from monitord.agents.known import all_agents
from monitord.client.wire import is_newer
from monitord.environment import storable_env
from monitord.install import health, location, notify, service
from monitord.install.changes import find_program, run
from monitord.install.plugin import Finding, Installer
from monitord.install.targets import installers
from monitord.paths import Paths
from monitord.sessions.model import Json


def _monitord(paths: Paths) -> Iterator[Finding]:
    if found := shutil.which("monitord"):
        yield Finding("command", found)
    else:
        yield Finding(
            "command", "`monitord` is not on PATH, so agents cannot run it", "Add its folder to PATH."
        )
    yield location.finding()
    yield from location.state_findings(paths)
    yield from health.findings(paths)
    yield from service.findings()


def _version(agent: Agent) -> Finding:
    if not find_program(agent.name):
        why = f"the only `{agent.name}` on PATH is in this project, where an agent could have replaced it"
        return Finding("version", why, f"Install {agent.title} outside your projects.")
    done = run([agent.name, "--version"])
    if done.returncode or not (found := re.search(r"\d+\.\d+\.\d+", done.stdout)):
        return Finding("version", f"`{agent.name} --version` fails", f"Install {agent.title} again.")
    if is_newer(agent.tested_version, found[0]):
        why = f"{found[0]} is older than {agent.tested_version}, which monitord is tested with"
        return Finding("version", why, f"Update {agent.title}.")
    return Finding("version", found[0])


def _login(agent: Agent, installer: Installer, paths: Paths) -> Finding:
    later = storable_env(os.environ) | notify.env_file(paths)
    variables = list(agent.login_variables(os.environ))
    fix = f"Log in with {agent.title} itself, or put NAME=value lines in {paths.join('env')}."
    if lost := [name for name in variables if os.environ.get(name) and name not in later]:
        return Finding("login", f"after a reboot, a turn would lack {', '.join(lost)}", fix)
    if any(later.get(name) for name in variables) or installer.has_stored_login(later):
        return Finding("login", "it outlasts a reboot")
    return Finding("login", "there is none", fix)


def _agent(agent: Agent, installer: Installer, paths: Paths) -> Iterator[Finding]:
    yield _version(agent)
    if not installer.installed():
        yield Finding("plugin", "not installed", installer.reinstall)
    elif not installer.current():
        yield Finding("plugin", "changed, or installed by another copy of monitord", installer.reinstall)
    else:
        yield Finding("plugin", "installed")
    if installer.installed():
        # While the old rules are there, `install` is the fix, and `examine` says so.
        yield from (
            each for each in installer.findings() if each.check != "rules" or not installer.outdated()
        )
    yield _login(agent, installer, paths)


def examine(paths: Paths) -> list[Json]:
    found = [("monitord", finding) for finding in _monitord(paths)]
    agents = all_agents()
    for name, installer in installers().items():
        if installer.outdated():
            why = "what monitord 0.1 installed lets the agent run its own code without approval"
            found.append((name, Finding("rules", why, installer.reinstall)))
        if shutil.which(name):
            found += [(name, finding) for finding in _agent(agents[name], installer, paths)]
        elif installer.installed():
            fix = f"Add its folder to PATH, or run `monitord uninstall {name}`."
            found.append((name, Finding("version", f"`{name}` is not on PATH", fix)))
    if all(subject == "monitord" for subject, _ in found):
        why = "none of claude, codex and opencode is on PATH"
        found.append(
            ("monitord", Finding("agents", why, "Install one, or use sessions with --exec.", minor=True))
        )
    return [
        {
            "subject": subject,
            "check": finding.check,
            "status": "ok" if not finding.fix else "note" if finding.minor else "problem",
            "detail": finding.detail,
            "fix": finding.fix,
        }
        for subject, finding in found
    ]
