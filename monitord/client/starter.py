"""Starts a daemon in the background, once however many callers want one."""

import _socket as socket
import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum

from monitord.client.connection import Connection, try_connect
from monitord.client.wire import is_newer
from monitord.errors import Invalid, Unreachable
from monitord.interpreter import daemon_variables
from monitord.paths import Paths, private
from monitord.version import VERSION

STARTED_BY = "MONITORD_STARTED_BY"  # Tells a daemon that it runs in the background, and who put it there.
_PATIENCE = 60.0
_MENDED_WITHIN = 5.0


@contextmanager
def _starting(paths: Paths) -> Iterator[None]:
    try:
        paths.create()
        with open(paths.start_lock, "ab", opener=private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        denied = isinstance(error, PermissionError) or error.strerror == "Read-only file system"
        raise Unreachable(
            f"Cannot start a daemon in {paths.home}: {'access denied, ' * denied}{error.strerror}.",
            "In an agent's sandbox, use monitord's MCP tools (`monitord install claude|codex` adds them). Else set"
            " MONITORD_HOME to a folder that you can write to.",
        ) from None


def is_locked(path: str) -> bool:
    with suppress(FileNotFoundError), ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, os.O_RDONLY))
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def daemon_runs(paths: Paths) -> bool:
    """Whether one holds the state folder. It may not be listening yet, or any more."""
    return is_locked(paths.daemon_lock) or is_locked(paths.home)


class StopMark(IntEnum):
    """Whether a person wants no daemon. The value is the lock file's size, which a full disk allows."""

    NONE = 0
    STOPPED = 1
    FOUND_NONE = 2  # `daemon stop` came when none ran, as just after a crash.


def mark_stop(paths: Paths, mark: StopMark) -> None:
    with suppress(OSError), open(paths.daemon_lock, "ab", opener=private) as lock:
        lock.truncate(mark)


def stopped_at(paths: Paths) -> int | None:
    with suppress(FileNotFoundError):
        if (lock := os.stat(paths.daemon_lock)).st_size:
            return lock.st_mtime_ns
    return None


class _Daemon:
    """A daemon that is starting, under a shell that reports its exit status until `release`."""

    def __init__(self, paths: Paths, env: Mapping[str, str], *flags: str) -> None:
        argv = [sys.executable, "-m", "monitord", "daemon", "run", *flags]
        with open(paths.daemon_stderr, "wb", opener=private) as stderr:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", '"$@"; exit', "sh", *argv],
                env={**daemon_variables(env), "MONITORD_HOME": paths.home, STARTED_BY: "client"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
            )
        self._paths = paths
        # A program that lives on must not be left with a zombie.
        threading.Thread(target=self.process.wait, daemon=True).start()

    def has_pid(self, pid: object) -> bool:
        with suppress(OSError):
            return isinstance(pid, int) and os.getsid(pid) == self.process.pid
        return False

    def release(self) -> None:
        """Make the daemon an orphan. An agent that exits kills all that descends from its MCP servers."""
        self.process.kill()

    def check(self) -> None:
        """Raise what the daemon said, if it has given up."""
        if (status := self.process.returncode) is None or not 0 <= status <= 128:
            return
        with open(self._paths.daemon_stderr, errors="replace") as file:
            said = [line.removeprefix("monitord: ") for line in file.read().splitlines()[-2:]]
        if status == Invalid.status and said:
            raise Invalid(*said)
        cause = " ".join(said) or f"it exited with status {status} (is the disk full?)"
        raise Unreachable(f"The daemon could not start: {cause}", f"See {self._paths.daemon_stderr}.")


def _waiting(paths: Paths) -> Iterator[None]:
    until = time.monotonic() + _PATIENCE
    while time.monotonic() < until:
        yield
        time.sleep(0.005)
    raise Unreachable(f"No daemon answered in {paths.home} within a minute.", f"See {paths.daemon_stderr}.")


def await_start(paths: Paths) -> None:
    """Return once nobody is starting or replacing a daemon, and any that runs has had time to mend its socket."""
    for _ in _waiting(paths):
        if not is_locked(paths.start_lock):
            break
    until = time.monotonic() + _MENDED_WITHIN
    while daemon_runs(paths) and time.monotonic() < until:
        if sock := try_connect(paths):
            return sock.close()
        time.sleep(0.02)


def start_daemon(paths: Paths, env: Mapping[str, str]) -> socket.socket:
    with _starting(paths):
        daemon = None
        for _ in _waiting(paths):
            if sock := try_connect(paths):
                break
            if (not daemon or daemon.process.returncode is not None) and not daemon_runs(paths):
                if daemon:
                    daemon.check()
                daemon = _Daemon(paths, env)
        if daemon:
            daemon.release()
    assert sock
    return sock


def _status(paths: Paths) -> dict[str, object]:
    with suppress(Unreachable), Connection(paths, start=False, env={}) as connection:
        return dict(connection.call("daemon.status", {}))
    return {}


def replace_daemon(paths: Paths, env: Mapping[str, str], *, only_if_older: bool = False) -> dict[str, object]:
    """Start a daemon that takes over from the one that runs, and return its status. No command is interrupted."""
    with _starting(paths):
        if only_if_older and not is_newer(VERSION, str(_status(paths).get("version", VERSION))):
            return {}
        daemon = _Daemon(paths, env, "--replace")
        for _ in _waiting(paths):
            if daemon.has_pid((status := _status(paths)).get("pid")):
                daemon.release()
                return status
            if daemon.process.returncode is not None:
                daemon.check()
                break  # It was killed. The next call starts another.
    return {}
