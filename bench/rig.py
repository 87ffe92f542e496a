"""A temporary home in which one side is measured once, with the tools that measuring needs. Linux only."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import psutil

import monitord
from bench.model import Missing, Plan, Wrong, expect

TOOLS = Path(__file__).resolve().parent.parent / ".tools" / "bench"
PEER_PATH = [TOOLS / "bin", TOOLS / "python" / "bin", TOOLS / "npm" / "node_modules" / ".bin"]
MONITORD = Path(sys.executable).parent / "monitord"
PATIENCE = 300
MIB = 1 << 20

_PR_SET_CHILD_SUBREAPER = 36


def program(name: str) -> str:
    if found := shutil.which(name, path=os.pathsep.join([*map(str, PEER_PATH), *os.get_exec_path()])):
        return found
    raise Missing(name)


def until[T](condition: Callable[[], T | None], what: str, pause: float = 0.002) -> T:
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Wrong(f"gave up waiting for {what}")
        time.sleep(pause)
    return value


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def rss(process: psutil.Process) -> float:
    return process.memory_info().rss / MIB


def peak_rss(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("events*.jsonl"))


def records(*paths: Path) -> Iterator[list[dict[str, Any]]]:
    """JSON Lines in batches. The benchmark reads the files itself, so that it does not trust monitord's reader."""
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 16) + file.readline():
                yield orjson.loads(b"[" + block[:-1].replace(b"\n", b",") + b"]")


def adopt_orphans() -> None:
    """Make daemons that detach stay among this process's descendants, where `Rig.close` finds them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_descendants() -> None:
    while found := psutil.Process().children(recursive=True):
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        with suppress(ChildProcessError):
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


class Rig:
    def __init__(self, plan: Plan, backend: str) -> None:
        self.plan, self.backend, self.size, self.runs = plan, backend, plan.size, plan.runs
        self.root = Path(tempfile.mkdtemp(dir=plan.folder))
        self.state = self.root / "state"
        self.cleanup = ExitStack()
        # Nothing is inherited, as the caller's variables might name their own agent, daemon or pm2.
        self.env = {
            "PATH": os.pathsep.join([str(MONITORD.parent), os.defpath]),
            "HOME": str(self.root),
            "XDG_RUNTIME_DIR": str(self.root),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "MONITORD_HOME": str(self.state),
            "MONITORD_BACKEND": backend,
        }

    def __enter__(self) -> Rig:
        return self

    def __exit__(self, *_: object) -> None:
        _end_descendants()
        self.cleanup.close()
        bugs = [it["text"] for it in self.events(None, "notice") if it["kind"] == "bug"]
        shutil.rmtree(self.root)
        expect("bugs that the daemon recorded", bugs, [])

    def spawn(self, *argv: str | Path, **options: Any) -> subprocess.Popen[bytes]:
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "env": self.env, **options}
        return self.cleanup.enter_context(subprocess.Popen(argv, cwd=self.root, **options))

    def run(self, *argv: str | Path, **options: Any) -> bytes:
        """Run a program to its end. There is no timeout, because waiting with one polls, which spoils timing."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "env": self.env, **options}
        done = subprocess.run(argv, cwd=self.root, stderr=subprocess.PIPE, **options)
        if done.returncode:
            raise Wrong(f"{Path(argv[0]).name} exited with {done.returncode}: {done.stderr[-500:].decode()}")
        return done.stdout or b""

    def cli(self, *args: str | Path) -> Any:
        return json.loads(self.run(MONITORD, *args, "--json"))

    def fifo(self, name: str) -> Path:
        os.mkfifo(path := self.root / name)
        return path

    @cached_property
    def daemon(self) -> psutil.Process:
        """Started on first use, as a user's first command would start it."""
        status = self.cli("daemon", "start")
        expect("the back end", status["backend"], self.backend)
        return psutil.Process(status["pid"])

    @cached_property
    def client(self) -> monitord.Client:
        _ = self.daemon
        return self.cleanup.enter_context(
            monitord.Client(self.state, start=False, env=self.env, cwd=self.root)
        )

    def async_client(self) -> monitord.AsyncClient:
        _ = self.daemon
        return monitord.AsyncClient(self.state, start=False, env=self.env, cwd=self.root)

    def idle_cpu(self, process: psutil.Process) -> float:
        """Milliseconds of CPU in 10 s, for a process with its threads and descendants, from a watch of 3 s."""
        seconds = 3.0  # Whole periods of both monitord's look at the clock and supervisord's tick.
        time.sleep(1.2)  # Work that was put off for a second belongs to what came before.
        # The ids that clock_getcpuclockid(3) gives. They count nanoseconds, where /proc counts in steps of 10 ms.
        clocks = [~it.pid << 3 | 2 for it in (process, *process.children(recursive=True))]
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(seconds)
        return (sum(map(time.clock_gettime, clocks)) - before) * 1000 * 10 / seconds

    def log_folder(self, session: str | None) -> Path:
        return self.state / "sessions" / session if session else self.state / "daemon"

    def events(self, session: str | None, kind: str) -> list[dict[str, Any]]:
        batches = records(*segments(self.log_folder(session)))
        return [event for batch in batches for event in batch if event["type"] == kind]


def open_to_write(fifo: Path) -> int:
    """Returns once a command has the FIFO open to read."""

    def attempt() -> int | None:
        with suppress(OSError):
            return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        return None

    return until(attempt, "a command to start")
