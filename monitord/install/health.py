"""Whether the daemon can do its work. These checks start no daemon, raise no notice and change no file."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from monitord.client.connection import Connection, NotRunning
from monitord.client.starter import daemon_runs, is_locked
from monitord.errors import MonitordError
from monitord.install import notify
from monitord.install.plugin import Finding
from monitord.paths import Paths
from monitord.storage.config import ConfigFile
from monitord.storage.ledger import FORMAT

_TIMEOUT = 4.0
_LEAST_BYTES = 4 << 20  # About what the ledger's journal takes between checkpoints.
_LEAST_FILES = 32  # Each command that runs needs a folder of several.


def _disk(paths: Paths) -> Finding:
    home = Path(paths.home)
    folder = next(each for each in (home, *home.parents) if os.path.exists(each))
    fix = "Free some space on it. `monitord sessions prune` deletes the logs of closed sessions."
    try:
        room = os.statvfs(folder)
        free = room.f_bavail * room.f_frsize
        if free < _LEAST_BYTES:
            return Finding("disk", f"the disk of {home} is full: {free >> 10} KiB are free", fix)
        if room.f_files and room.f_favail < _LEAST_FILES:
            return Finding("disk", f"the disk of {home} is full: it has {room.f_favail} inodes left", fix)
        # Only a write shows a quota or a read-only mount. The file has no name, so nothing is left of it.
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(1 << 16))
    except OSError as error:
        fix = "Mend that, or set MONITORD_HOME to a folder that you can write to."
        return Finding("disk", f"{folder} cannot be written: {error.strerror}", fix)
    return Finding("disk", f"{free >> 20:,} MiB free")


def _damage(path: Path) -> str | None:
    """Reads every page, and compares each index with its table."""
    # With no journal beside it the file is whole. SQLite would make one, even to read, unless it is told so.
    mode = "mode=ro" if os.path.exists(f"{path}-wal") else "immutable=1"
    with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=_TIMEOUT)) as db:
        if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
            return f"it has format {found}, and this monitord reads up to {FORMAT}"
        verdict: str = db.execute("PRAGMA integrity_check(1)").fetchone()[0]
        return None if verdict == "ok" else verdict.splitlines()[-1]


def _ledger(paths: Paths) -> Finding:
    path = Path(paths.ledger)
    fix = "Run `monitord daemon stop`. Then restore it, or move it and its -wal file away to start anew."
    if not os.path.exists(path) or not path.stat().st_size:
        if not any(Path(paths.join("sessions")).glob("*")):
            return Finding("ledger", "none yet")
        return Finding("ledger", f"{path} is missing or empty, although sessions have logs", fix)
    try:
        damage = _damage(path)
    except sqlite3.OperationalError as error:
        return Finding("ledger", f"{path} cannot be read: {error}", "See to its disk and its permissions.")
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        damage = str(error)
    return Finding("ledger", f"{path} is damaged: {damage}", fix) if damage else Finding("ledger", "intact")


def _daemon(paths: Paths) -> tuple[Finding, int | None]:
    """Also returns the pid of a daemon that answers."""
    try:
        with Connection(paths, start=False, timeout=_TIMEOUT) as connection:
            pid = connection.call("daemon.status", {})["pid"]
        return Finding("daemon", f"running, with pid {pid}"), pid
    except NotRunning:
        with suppress(OSError):
            if daemon_runs(paths) and not is_locked(paths.start_lock):
                why = f"a daemon runs in {paths.home}, but nothing listens on its socket"
                return Finding("daemon", why, "If this stays, end that process."), None
        return Finding("daemon", "not running; the next command starts it"), None
    except MonitordError as error:
        return Finding("daemon", error.cause, error.fix or "Run `monitord daemon restart`."), None


def findings(paths: Paths) -> Iterator[Finding]:
    daemon, pid = _daemon(paths)
    yield from (daemon, _disk(paths), _ledger(paths))
    try:
        config = ConfigFile(paths.config, lambda _: None).last
    except MonitordError as error:
        yield Finding("config", error.cause, error.fix or "Mend it.")
    else:
        if config.notify:
            yield notify.finding(config.notify, paths, pid)
