"""Where everything lives in the state folder.

Paths are plain strings, because this module is on the CLI's call path and pathlib is slow to import.
"""

import os
import stat
import sys
from collections.abc import Mapping

from monitord.errors import Refused

_SOCKET_PATH_LIMIT = 100  # sun_path holds 104 bytes on macOS and 108 on Linux.


def default_home(env: Mapping[str, str]) -> str:
    if home := env.get("MONITORD_HOME"):
        return home
    user = env.get("HOME") or os.path.expanduser("~")
    if sys.platform == "darwin":
        return os.path.join(user, "Library", "Application Support", "monitord")
    return os.path.join(env.get("XDG_STATE_HOME") or os.path.join(user, ".local", "state"), "monitord")


def service_file(env: Mapping[str, str]) -> str:
    """Where `monitord install service` puts the user service."""
    user = env.get("HOME") or os.path.expanduser("~")
    if sys.platform == "darwin":
        return os.path.join(user, "Library", "LaunchAgents", "monitord.plist")
    config = env.get("XDG_CONFIG_HOME") or os.path.join(user, ".config")
    return os.path.join(config, "systemd", "user", "monitord.service")


def private(path: str, flags: int) -> int:
    """An opener for `open()` that creates files which only their owner can read."""
    return os.open(path, flags, 0o600)


def make_folder(path: str) -> None:
    """Like `os.makedirs`, which would give its mode to the last folder only."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def replace_file(path: str, content: bytes) -> None:
    """Write a file so that a reader sees the old content or the new, never a part."""
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.draft")
    try:
        with open(draft, "wb", opener=private) as file:
            file.write(content)
    except OSError:
        if os.path.isfile(draft):  # On a full disk, a part of it would hold the last blocks.
            os.unlink(draft)
        raise
    os.replace(draft, path)


class Paths:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = os.path.realpath(os.path.expanduser(home or default_home(os.environ)))
        self.config = self.join("config.toml")
        self.env = self.join("env")
        self.ledger = self.join("ledger.sqlite3")
        self.daemon_lock = self.join("daemon.lock")
        self.start_lock = self.join("start.lock")
        self.daemon_stderr = self.join("daemon.stderr")

    def join(self, *names: str) -> str:
        return os.path.join(self.home, *names)

    def log_folder(self, session_id: str | None) -> str:
        """The folder of a session's event log, or with no session, of the daemon's own."""
        return self.join("sessions", session_id) if session_id else self.join("daemon")

    def create(self) -> None:
        make_folder(self.home)
        mode = stat.S_IMODE(os.stat(self.home).st_mode)
        if mode & stat.S_ISVTX or self.home == "/":
            raise Refused(
                f"{self.home} is shared, so it cannot be the state folder.",
                "Set MONITORD_HOME to a new folder.",
            )
        if mode != 0o700:
            os.chmod(self.home, 0o700)

    def socket(self, of: str = "daemon") -> str:
        """The daemon's, or the keeper's."""
        path = self.join(f"{of}.sock")
        if len(os.fsencode(path)) <= _SOCKET_PATH_LIMIT:
            return path
        import hashlib

        # Not $TMPDIR: callers with different environments must agree on this path.
        folder = f"/tmp/monitord-{os.getuid()}"
        make_folder(folder)
        found = os.lstat(folder)
        if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
            raise Refused(
                f"{folder} is not a private folder of yours, so the socket cannot go there.",
                "Remove it, or choose a shorter MONITORD_HOME.",
            )
        name = hashlib.sha256(os.fsencode(self.home)).hexdigest()[:24]
        return f"{folder}/{name}.sock" if of == "daemon" else f"{folder}/{name}.{of}.sock"
