"""Protects a person who upgrades from version 0.1 and never runs `install` again.

That version allowed shell commands through which an agent could leave its sandbox. Whichever of a hook, the MCP
server and the daemon runs first takes them away. The notice waits in a file, since only a daemon can raise one.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from monitord.errors import MonitordError
from monitord.install import launchers
from monitord.install.changes import Changes
from monitord.install.plugin import Installer
from monitord.install.targets import installers
from monitord.paths import Paths, private, service_file
from monitord.text import one_line

_PENDING = "upgrade-notices"


def _outdated() -> Iterator[Installer]:
    for installer in installers().values():
        with suppress(OSError):  # An agent cannot use settings that its own user cannot read.
            if installer.outdated():
                yield installer


def _notice(installer: Installer, failure: Exception | None = None) -> str:
    danger = f"What monitord 0.1 installed for {installer.name} let it run its own code without approval"
    if failure:
        return f"{danger}, and could not be removed: {one_line(str(failure), 400)} {installer.reinstall}"
    return (
        f"{danger}. That has been removed, and it now sets wakes with monitord's MCP tools."
        f" {installer.reinstall} Then restart its open sessions, which may still have the old rights."
    )


def _withdraw_each() -> Iterator[str]:
    for installer in _outdated():
        try:
            installer.withdraw(Changes(dry_run=False))
        except (MonitordError, OSError) as error:
            yield _notice(installer, error)
        else:
            yield _notice(installer)


def withdraw(paths: Paths, *, collect: bool = False) -> list[str]:
    """With `collect`, return the notices that wait and forget them. This never raises."""
    with suppress(MonitordError, OSError):
        launchers.isolate(Path(service_file(os.environ)), Changes(dry_run=False))
    if not any(_outdated()) and not (collect and os.path.exists(paths.join(_PENDING))):
        return []
    try:
        paths.create()
        with open(paths.join(_PENDING), "a+", errors="replace", opener=private) as pending:
            fcntl.flock(pending, fcntl.LOCK_EX)  # An agent starts its hooks and its server at once.
            pending.seek(0)
            notices = list(dict.fromkeys([*pending.read().splitlines(), *_withdraw_each()]))
            pending.truncate(0)
            if not collect:
                pending.writelines(f"{notice}\n" for notice in notices)
            return notices
    except MonitordError, OSError:  # The rules must go even if the state folder cannot be written.
        return list(_withdraw_each())


def withdraw_and_report(paths: Paths) -> list[str]:
    """For a daemon that starts: the texts of the notices that it should raise."""
    return withdraw(paths, collect=True)
