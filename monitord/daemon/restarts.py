"""When a daemon that has gone comes back by itself.

The rules:

- The keeper restarts a daemon that was killed or has crashed, unless a service manager is there to do that.
- A background daemon is also restarted after SIGTERM, which may have been meant for another program. In the
  foreground, a signal is the way to stop it.
- `daemon stop` means stop. It leaves a mark, which holds until a command or a login starts a daemon.
- A daemon that nobody is watching start does not fail on a mistake in config.toml. It takes the settings that the
  last one started with.
"""

import os
import sys
import time
from contextlib import suppress

from monitord.client.starter import STARTED_BY, StopMark, is_locked, stopped_at
from monitord.daemon.modules import configured_modules
from monitord.errors import Invalid
from monitord.paths import Paths, replace_file
from monitord.process.keeper import Keeper
from monitord.storage.config import ConfigFile

_RESTART_WITHIN = 10.0  # A service manager waits 2 s.


def ask_for_restart(keeper: Keeper, paths: Paths, backend: str) -> None:
    env = {**os.environ, "MONITORD_HOME": paths.home, "MONITORD_BACKEND": backend, STARTED_BY: "keeper"}
    isolated = ["-E"] * sys.flags.ignore_environment + ["-s"] * sys.flags.no_user_site
    keeper.restart_with([sys.executable, *isolated, "-m", "monitord", "daemon", "run"], env)


def why_not_restart(paths: Paths) -> int | None:
    """For a daemon that the keeper has started: the status to exit with, if it should. 0 means for good."""
    if stopped_at(paths) or not os.path.exists(paths.ledger):
        return 0
    return os.EX_TEMPFAIL if is_locked(paths.start_lock) else None


def lapsed_stop(paths: Paths) -> int | None:
    """For a service that is starting: the time of a `daemon stop` that it need not heed, as it came before this login.

    One that found no daemon a moment ago fell between a crash and this very restart, and holds.
    """
    with suppress(FileNotFoundError):
        lock = os.stat(paths.daemon_lock)
        if lock.st_size == StopMark.FOUND_NONE and abs(time.time() - lock.st_mtime) < _RESTART_WITHIN:
            return None
    return stopped_at(paths)


def _last_good(paths: Paths) -> str:
    return paths.join(".config.started.toml")


def read_config(paths: Paths, *, unattended: bool) -> tuple[ConfigFile, Invalid | None]:
    """The settings to start with, and the mistake in config.toml if they are earlier ones."""
    try:
        config = ConfigFile(paths.config)
        configured_modules(config.last, paths.config)
    except Invalid as mistake:
        if not unattended:
            raise
        return ConfigFile(paths.config, start_with=_last_good(paths)), mistake
    return config, None


def keep_config(paths: Paths) -> None:
    """Call once a daemon has started with config.toml as it is."""
    contents = []
    for path in (paths.config, _last_good(paths)):
        try:
            with open(path, "rb") as file:
                contents.append(file.read())
        except OSError:
            contents.append(b"")
    if contents[0] != contents[1]:
        with suppress(OSError):
            replace_file(_last_good(paths), contents[0])
