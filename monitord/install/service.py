"""The user service, which starts the daemon at login, and so after a reboot: systemd, or on macOS launchd."""

import getpass
import os
import plistlib
import re
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import psutil

from monitord.client.connection import Connection
from monitord.client.starter import replace_daemon
from monitord.errors import Refused, Unreachable
from monitord.install.changes import Changes, run
from monitord.install.plugin import Finding
from monitord.interpreter import daemon_variables, python_argv
from monitord.paths import Paths, service_file

# Control characters, and bytes that are not UTF-8. systemd would skip the line, and XML cannot hold them.
_UNWRITABLE = r"[\x00-\x1f\x7f\ud800-\udfff]"
_OF_THIS_LOGIN = ("TMPDIR", "XDG_RUNTIME_DIR")
_NO_MANAGER = "No service manager answers for this user."

_UNIT = """\
# Written by `monitord install service`. Keep changes of your own in `systemctl --user edit monitord`.
[Unit]
Description=monitord, which continues coding agents
# A daemon that cannot start now, as on a full disk, must still be tried once that is mended.
StartLimitIntervalSec=0

[Service]
# Through sh, because systemd refuses a program whose path has a quote in it.
ExecStart=/bin/sh -c 'exec "$$@"' monitord {command}
{environment}
SyslogIdentifier=monitord
Restart=on-failure
RestartSec=2
# The daemon exits with 75 when it finds that monitord has been upgraded.
SuccessExitStatus=75
RestartForceExitStatus=75
# Watched commands and turns outlive the daemon, and it outlives any of them.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy=default.target
"""


def _quoted(word: str) -> str:
    """One word of a unit file, as in systemd.syntax(7), with no specifier in it."""
    if re.fullmatch(r"[\w/.=:-]+", word, re.ASCII):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


class _Manager(ABC):
    about: str

    def __init__(self) -> None:
        self.file = Path(service_file(os.environ))

    @abstractmethod
    def answers(self) -> bool: ...

    @abstractmethod
    def text(self, argv: list[str], env: dict[str, str]) -> str: ...

    @abstractmethod
    def running(self) -> bool:
        """Now, and again after the next login."""

    @abstractmethod
    def start(self, changes: Changes) -> None:
        """Start what the file says now, in place of what runs."""

    @abstractmethod
    def remove(self, changes: Changes) -> None: ...


class _Systemd(_Manager):
    about = "a systemd unit with KillMode=process"
    _CTL = ("systemctl", "--user")

    def _holds(self, *question: str) -> bool:
        return not run([*self._CTL, *question]).returncode

    def answers(self) -> bool:
        return self._holds("show", "--property=Version")

    def text(self, argv: list[str], env: dict[str, str]) -> str:
        return _UNIT.format(
            command=" ".join(_quoted(word.replace("$", "$$")) for word in argv),
            environment="\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in env.items()),
        )

    def running(self) -> bool:
        return self._holds("is-enabled", self.file.name) and self._holds("is-active", self.file.name)

    def start(self, changes: Changes) -> None:
        # By its path, since the manager may not have been given this XDG_CONFIG_HOME.
        changes.run(*self._CTL, "enable", str(self.file))
        changes.run(*self._CTL, "daemon-reload")
        changes.run(*self._CTL, "restart", self.file.name)

    def remove(self, changes: Changes) -> None:
        known = self._is_loaded()
        if known:
            changes.run(*self._CTL, "stop", self.file.name)
            changes.run(*self._CTL, "disable", self.file.name)
        config = self.file.parents[2]
        for path in (self.file.parent / "default.target.wants" / self.file.name, self.file):
            changes.remove(path, config if os.environ.get("XDG_CONFIG_HOME") else config.parent)
        if known:
            changes.run(*self._CTL, "daemon-reload")

    def _is_loaded(self) -> bool:
        """From this very file. With another HOME, the manager's monitord is somebody else's."""
        found = run([*self._CTL, "show", "--property=FragmentPath", "--value", self.file.name]).stdout
        return bool(found.strip()) and Path(found.removesuffix("\n")).resolve() == self.file.resolve()


class _Launchd(_Manager):
    about = "a launchd agent with AbandonProcessGroup"

    def __init__(self) -> None:
        super().__init__()
        self._domain = f"gui/{os.getuid()}"
        self._job = f"{self._domain}/{self.file.stem}"

    def answers(self) -> bool:
        return not run(["launchctl", "print", self._domain]).returncode

    def text(self, argv: list[str], env: dict[str, str]) -> str:
        job = {
            "Label": self.file.stem,
            "ProgramArguments": argv,
            "EnvironmentVariables": env,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ThrottleInterval": 2,
            "AbandonProcessGroup": True,
            "ProcessType": "Interactive",  # Any other kind has its CPU and I/O throttled, children included.
        }
        return plistlib.dumps(job).decode()

    def running(self) -> bool:
        return not run(["launchctl", "print", self._job]).returncode

    def _unload(self, changes: Changes) -> None:
        if self.running():
            changes.run("launchctl", "bootout", self._job)
            until = time.monotonic() + 30  # bootout may return before the job has gone.
            while not changes.dry_run and self.running() and time.monotonic() < until:
                time.sleep(0.1)

    def start(self, changes: Changes) -> None:
        self._unload(changes)
        changes.run("launchctl", "bootstrap", self._domain, str(self.file))

    def remove(self, changes: Changes) -> None:
        self._unload(changes)
        changes.remove(self.file, self.file.parents[1])


def _manager() -> _Manager:
    return _Launchd() if sys.platform == "darwin" else _Systemd()


def _command() -> list[str]:
    return [*python_argv(), "daemon", "run", "--standby"]


def _variables() -> dict[str, str]:
    home = Paths().home
    for path in (home, sys.executable):
        if re.search(_UNWRITABLE, path):
            raise Refused(
                f"A service cannot name {path!r}: it has a control character, or bytes that are not UTF-8.",
                "Move it to a folder with a plainer name.",
            )
    return {
        name: value
        for name, value in sorted({**daemon_variables(os.environ), "MONITORD_HOME": home}.items())
        if name not in _OF_THIS_LOGIN and not re.search(_UNWRITABLE, value)
    }


def _hand_over(changes: Changes) -> None:
    """Before the service is stopped: if it is the daemon and anything waits, an ordinary daemon takes over."""
    paths, needed = Paths(), False
    with suppress(Unreachable, psutil.Error), Connection(paths, start=False) as daemon:
        status = daemon.call("daemon.status", {})
        if "--standby" in psutil.Process(status["pid"]).cmdline():
            needed = True  # Unless it says otherwise. An older daemon will not.
            waits = any(session["waitingOn"] for session in daemon.call("sessions.list", {}))
            needed = waits or status["monitors"] or status["turns"]
    if needed:
        changes.made.append("hand the waiting work over to a daemon outside the service")
        if not changes.dry_run:
            replace_daemon(paths, os.environ)


def available() -> bool:
    return _manager().answers()


def installed() -> bool:
    return _manager().file.exists()


def install(dry_run: bool) -> list[str]:
    """Returns the changes that were made, or would be. A second call makes none."""
    manager, changes, was_installed = _manager(), Changes(dry_run), installed()
    if not (answers := manager.answers()) and not dry_run:
        raise Refused(
            _NO_MANAGER,
            "Run this in an ordinary login, not under su or in a container. Without the service, the next"
            " monitord command starts the daemon after a reboot.",
        )
    text = manager.text(_command(), _variables())
    if changes.write(manager.file, text, manager.about) or not manager.running():
        try:
            if was_installed:
                _hand_over(changes)
            manager.start(changes)
        except Refused:
            if not was_installed:  # The file's being there is what tells callers that a reboot is safe.
                with suppress(Refused):
                    manager.remove(changes)
            raise
    return changes.made if answers else [*changes.made, f"none of this can be done now. {_NO_MANAGER}"]


def uninstall(dry_run: bool) -> list[str]:
    manager, changes = _manager(), Changes(dry_run)
    if installed():
        _hand_over(changes)
        manager.remove(changes)
    return changes.made


def findings() -> list[Finding]:
    """Whether a daemon would run after a reboot, for `doctor`."""
    manager, fix = _manager(), "Run `monitord install service`."
    if not installed():
        why = "not installed, so after a reboot nothing fires until the next monitord command"
        other = "This user has no service manager. Have `monitord daemon start` run at boot, as by cron's @reboot."
        return [Finding("service", why, fix if manager.answers() else other, minor=True)]
    if not manager.running():
        return [Finding("service", "installed, but not enabled and running", fix)]
    text = manager.file.read_text(errors="replace")
    if not all(
        line in text for line in manager.text(_command(), {"MONITORD_HOME": Paths().home}).split("\n")
    ):
        return [Finding("service", "it was set up for another copy of monitord or another state folder", fix)]
    found = [Finding("service", "installed and running")]
    if isinstance(manager, _Systemd) and not Path("/var/lib/systemd/linger", getpass.getuser()).exists():
        why = "systemd ends it, with every watched command, when you log out, and starts it only when you log in"
        found.append(Finding("service", why, "To keep it running, run `loginctl enable-linger`.", minor=True))
    return found
