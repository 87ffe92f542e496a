"""The machine under test: a box with clocks that can be moved, and its state folder on a small disk.

It has a pid namespace to itself, so every process that it can see is its own.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import monitord
from monitord.paths import Paths
from tests.harness import PATIENCE, ROOT, Box, alive, until
from tests.soak import hook
from tests.venvs import borrowing_venv

RECOVERY = 30  # Seconds that monitord may take to mend itself, with several soaks on the same two cores.
ANCHOR = "anchor"  # A session with a distant wake, so that something always waits.

SILENT = "something ended silently"
LOST = "something was lost"
REPEATED = "something was repeated"
RUNAWAY = "something ran away"


class Broken(Exception):
    """A promise was not kept."""


def require(condition, promise, *facts):
    if not condition:
        raise Broken(" ".join([f"{promise}:", *(str(fact)[:1500] for fact in facts)]))


def await_none(unfinished, promise, patience=PATIENCE):
    """Wait until `unfinished()` is empty. Fails once it has given the same thing for too long."""
    last, since, pause = None, time.monotonic(), 0.01
    while left := unfinished():
        if left != last:
            last, since = left, time.monotonic()
        require(time.monotonic() - since < patience, promise, left)
        time.sleep(pause := min(pause * 1.5, 0.1))


class Usage(NamedTuple):
    pid: int
    descriptors: list[str]
    objects: int
    rss: int


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    state: str
    argv: list[str]

    @property
    def job(self):
        """The job whose wrapper this is. A command that has just been forked has the same argv, but leads nothing."""
        return self.argv[-1] if self.argv[-2:-1] == ["monitord-job"] and self.session == self.pid else None

    @property
    def is_daemon(self):
        return " daemon run" in " ".join(self.argv)


def processes():
    """All in the namespace but its first process and the soak."""
    found = []
    for pid in set(psutil.pids()) - {1, os.getpid()}:
        with suppress(FileNotFoundError, ProcessLookupError):
            state, parent, _, session = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
            argv = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")[:-1]
            found.append(Process(pid, int(parent), int(session), state, argv))
    return sorted(found)


class Rig:
    def __init__(self, root, backend, disk):
        self.disk = disk
        self.box = box = Box(root, backend, disk / "state")
        (shared := box.home / "shared").write_bytes(bytes(24))
        self._shared = hook.share(shared)
        self._python, packages = borrowing_venv(root / "venv")
        load = f"__import__('tests.soak.hook').soak.hook.install({str(shared)!r})"
        (packages / "soak.pth").write_text(f"{ROOT}\nimport sys; 'run' in sys.orig_argv and {load}\n")
        self.notified, self.notifier_runs = box.home / "notified", box.home / "notifier"
        box.configure(f"notify = 'echo $MONITORD_JOB >> {self.notifier_runs}; cat >> {self.notified}'\n")
        self.client = monitord.Client(box.state, env=box.env, cwd=box.cwd, start=False)
        self.socket = Paths(box.state).socket()
        self.latest = self.now()  # That the wall clock has shown.
        self.pid = None  # The daemon's. None from a kill until the next one has answered.
        self.slowest_restart = self._killed_at = 0.0
        self._diary = open(root / "faults.log", "w", buffering=1)  # noqa: SIM115

    def note(self, *words):
        """For whoever has to explain a failure. The time is the one that the daemon's events have."""
        print(
            time.strftime("%F %T", time.gmtime(now := self.now())) + f"{now % 1:.3f}"[1:],
            *words,
            file=self._diary,
        )

    def now(self):
        return time.time() + self._shared[hook.PASSED] + self._shared[hook.JUMPED]

    def pass_time(self, seconds):
        """Move both clocks."""
        self.note("time passes by", seconds)
        self._shared[hook.PASSED] += seconds

    def jump(self, seconds):
        """Move the wall clock alone, as a sleep does, or a person who sets it."""
        self.note("the wall clock jumps by", seconds)
        self.latest = max(self.latest, self.now())
        self._shared[hook.JUMPED] += seconds

    def start(self):
        box = self.box
        subprocess.run(
            [self._python, "-m", "monitord", "daemon", "start"], env=box.env, cwd="/", capture_output=True
        )
        self.await_daemon()
        self.client.new_session(ANCHOR, exec="true")
        self.client.wake(ANCHOR, "It never comes.", delay="5000w")

    def await_daemon(self):
        """Wait until the daemon answers. None may have died but by `kill_daemon`."""

        def trouble():
            require(not self.pid or alive(self.pid), "the daemon died", self.said())
            self.client.close()  # An open connection would work without the socket's file.
            try:
                pid = self.client.status()["pid"]
            except monitord.MonitordError as error:
                return error.cause
            require(self.pid in (None, pid), "another daemon took over")
            if not self.pid and self._killed_at:
                self.slowest_restart = max(self.slowest_restart, time.monotonic() - self._killed_at)
                self.note("daemon", pid, "answers")
            self.pid = pid

        await_none(trouble, "the daemon did not recover", RECOVERY)

    def helpers(self, name):
        """The daemon's spawner or keeper, in a list."""
        return [it for it in processes() if it.parent == self.pid and f"monitord-{name}" in it.argv]

    def await_keeper(self):
        """Wait until the daemon has a keeper that runs."""
        self.await_daemon()
        await_none(
            lambda: not any(it.state in "RSD" for it in self.helpers("keeper")), "no keeper runs", RECOVERY
        )
        self.await_daemon()  # Once it answers, it has told a new keeper everything.

    def kill_daemon(self, pid):
        self.note("kill daemon", pid)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        until(lambda: not alive(pid))
        self.pid, self._killed_at = None, time.monotonic()

    def said(self):
        path = Path(Paths(self.box.state).daemon_stderr)
        return path.read_text(errors="replace")[-1500:] if path.exists() else ""

    def jobs(self):
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self.box.state / "jobs"))
        return []

    def descriptors(self):
        found = []
        for entry in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found += [os.readlink(entry)] * (
                    int(entry.name) > 2
                )  # The first three are its starter's choice.
        return sorted(found)

    def usage(self):
        self._shared[hook.OBJECTS] = 0
        os.kill(self.pid, signal.SIGUSR1)
        objects = until(lambda: self._shared[hook.OBJECTS])
        return Usage(self.pid, self.descriptors(), int(objects), psutil.Process(self.pid).memory_info().rss)
