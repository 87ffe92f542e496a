"""A real daemon in a temporary home, with a scrubbed environment, and a clock that tests can move."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anyio
import psutil

import monitord
from monitord.client.starter import StopMark, is_locked, mark_stop
from monitord.paths import Paths
from monitord.process.tree import KEEPER_NAME
from monitord.storage.reader import LogReader, parse

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parent.parent
PATIENCE = 60


def scrubbed(home, **extra):
    """No variable of whoever runs the tests gets through, as it might name their own agent."""
    path = os.pathsep.join([str(BIN), "/usr/local/bin", "/opt/homebrew/bin", os.defpath])
    passed = {name: os.environ[name] for name in ("MONITORD_PORTABLE",) if name in os.environ}
    return {"PATH": path, "HOME": str(home), "LANG": "C.UTF-8", "TZ": "UTC", **passed, **extra}


def until(condition, timeout=PATIENCE):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


async def eventually(condition, timeout=PATIENCE):
    """`until`, for async tests. `condition` may be a coroutine function."""
    with anyio.fail_after(timeout):
        while True:
            value = condition()
            if value := (await value if hasattr(value, "__await__") else value):
                return value
            await anyio.sleep(0.01)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _is_closed(process):
    pipes = (process.stdin, process.stdout, process.stderr)
    return process.returncode is not None and all(pipe.closed for pipe in pipes if pipe)


def _is_keeper(process):
    with suppress(psutil.Error):
        return process.cmdline()[:1] == [KEEPER_NAME]
    return False


def read_events(state, session, kind=None):
    """The events of a session, or with None of the daemon, from the files."""
    events = [event for block in LogReader(Paths(state), session).read() for event in parse(block)]
    return [event for event in events if kind in (None, event["type"])]


class SimulatedClock(monitord.Clock):
    """Stands still until it is moved."""

    def __init__(self, start=1_800_000_000.0):
        self.time, self.jumped = start, 0.0

    def now(self):
        return self.time

    def monotonic(self):
        return self.time - self.jumped

    def jump(self, host, seconds):
        """Move only the wall clock, as a sleep or a correction does."""
        self.time, self.jumped = self.time + seconds, self.jumped + seconds
        host.core.clocks.look_for_jump()
        host.core.timer.fire_due()

    def advance(self, host, seconds):
        """Move on, and fire each timer at its own time on the way. Tasks that this wakes have not run yet."""
        end = self.time + seconds
        while (due := host.core.timer.next_due()) <= end:
            self.time = max(self.time, due)
            host.core.timer.fire_due()
        self.time = end


class Box:
    """One user's machine: a home, a state folder and a directory to work in."""

    def __init__(self, root, backend="asyncio", state=None):
        self.root, self.backend = Path(root), backend
        self.home, self.cwd, self.state = self.root / "home", self.root / "work", state or self.root / "state"
        self.home.mkdir(exist_ok=True)
        self.cwd.mkdir(exist_ok=True)
        self.env = scrubbed(self.home, MONITORD_HOME=str(self.state), MONITORD_BACKEND=backend)
        self._started = []
        self.client = monitord.Client(self.state, env=self.env, cwd=self.cwd)

    def popen(self, *args, env=None, cwd=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [BIN / "monitord", *(arg if isinstance(arg, bytes) else str(arg) for arg in args)]
        process = subprocess.Popen(command, env={**self.env, **(env or {})}, cwd=cwd or self.cwd, **options)
        self._started = [*(it for it in self._started if not _is_closed(it)), process]
        return process

    def cli(self, *args, status=0, input="", **options):
        """Run the command, and check its exit status unless `status` is None."""
        with self.popen(*args, stdin=subprocess.PIPE, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=2 * PATIENCE)
            finally:
                process.kill()
        assert "Traceback" not in stderr and "may be a bug" not in stderr, stderr
        assert status in (None, process.returncode), f"exit {process.returncode}: {stdout}{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def configure(self, text):
        self.state.mkdir(mode=0o700, exist_ok=True)
        (self.state / "config.toml").write_text(text)

    def events(self, session, kind=None):
        return read_events(self.state, session, kind)

    def lines(self, session, monitor=None, stream="stdout"):
        events = self.events(session, "monitor.line")
        return [it["line"] for it in events if it["stream"] == stream and monitor in (None, it["monitorId"])]

    def turns(self, session, count):
        """Wait until `count` turns have ended, and return their `turn.ended` events."""
        until(lambda: len(self.events(session, "turn.ended")) >= count)
        return self.events(session, "turn.ended")

    def watch(self, session, command, **options):
        """Run a monitor to its end."""
        monitor = self.client.start_monitor(session, command, **options)
        return self.client.wait_monitor(monitor["id"], timeout=f"{PATIENCE}s")

    def kill_daemon(self):
        """SIGKILL the daemon, and have none run until the next call. `crash` lets it come back by itself."""
        pid = self.client.status()["pid"]
        mark_stop(Paths(self.state), StopMark.STOPPED)
        os.kill(pid, signal.SIGKILL)
        until(lambda: not alive(pid) and not is_locked(Paths(self.state).daemon_lock))

    def crash(self):
        """SIGKILL the daemon, and return its pid."""
        os.kill(pid := self.client.status()["pid"], signal.SIGKILL)
        until(lambda: not alive(pid))
        return pid

    def keepers(self):
        return [process for process in self._everything() if _is_keeper(process)]

    def processes(self):
        """The daemon and all that it started, but for its keeper."""
        return [process for process in self._everything() if not _is_keeper(process)]

    def _everything(self):
        """Whatever has this box's state folder in its environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("MONITORD_HOME") == str(
                    self.state.resolve()
                ):
                    found.append(process)
        return found

    def reboot(self):
        """Kill the daemon, then everything that it ran, with no chance to record anything."""
        self.kill_daemon()
        self._kill_all()

    def _kill_all(self):
        while processes := self._everything():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.Error):
                        process.send_signal(number)
            time.sleep(0.01)

    def close(self):
        """End everything, and fail if the daemon has recorded a bug."""
        self.client.close()
        self._kill_all()
        for process in self._started:
            with suppress(BrokenPipeError), process:
                process.kill()
        errors = [
            event["payload"]["traceback"]
            for event in self.events(None, "trace")
            if event["kind"] == "daemon/error"
        ]
        bugs = [event for event in self.events(None, "notice") if event["kind"] == "bug"]
        assert not bugs, "\n".join(errors)
