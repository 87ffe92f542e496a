"""A command under its wrapper, whether this daemon started it or an earlier one did."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, suppress

import anyio

from monitord.process import launch, tree
from monitord.process.launch import Command
from monitord.process.spawner import Spawner
from monitord.process.spool import Spool, resize_pipe

STREAMS = ("stdout", "stderr")


def signal_name(status: int | None) -> str | None:
    """The signal that a shell's status of 128+N names."""
    if status is not None and status > 128:
        with suppress(ValueError):
            return signal.Signals(status - 128).name
    return None


def _delete(folder: str) -> None:
    """`status` is made last and goes first, so that a crash never leaves it in a folder that is not whole."""
    with suppress(FileNotFoundError):
        os.unlink(f"{folder}/status")
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


class Child:
    __slots__ = (
        "_bell",
        "folder",
        "found_ended",
        "pid",
        "problem",
        "running",
        "spools",
        "status",
        "wrapper",
    )

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.wrapper: int | None = None
        self.pid: int | None = None
        self.status: int | None = None
        self.running = True  # False once the command has ended or its wrapper is gone.
        self.found_ended = False  # It was over before this daemon looked.
        self.problem = ""  # Why the wrapper could not be started, if that is known.
        self.spools: dict[str, Spool] = {}
        names = [name.partition(".") for name in os.listdir(folder)]
        with ExitStack() as undo:
            for stream in STREAMS:
                numbers = [int(number) for name, _, number in names if name == stream and number]
                self.spools[stream] = Spool(folder, stream, numbers)
                undo.callback(self.spools[stream].close)
            self._bell = os.open(f"{folder}/bell", os.O_RDONLY | os.O_NONBLOCK)
            undo.pop_all()

    @classmethod
    def start(cls, folder: str, command: Command, spawner: Spawner) -> Child:
        with ExitStack() as undo:
            undo.callback(_delete, folder)
            launch.prepare(folder, command)
            child = cls(folder)
            undo.callback(child.close)
            resize_pipe(child._bell, 4096)
            launch.launch(folder, command, spawner)
            undo.pop_all()
        return child

    @classmethod
    def attach(cls, folder: str) -> Child | None:
        """Pick up the command in `folder`. None means that it surely never ran."""
        if os.path.exists(f"{folder}/status"):
            with ExitStack() as undo:
                child = cls(folder)
                undo.callback(child.close)
                child.refresh()
                child.found_ended = not child.running
                if child.running or child.wrapper:
                    undo.pop_all()
                    return child
        _delete(folder)
        return None

    def refresh(self) -> None:
        # The bell first: once that has no writer, the status file is final.
        held = True
        with suppress(BlockingIOError):
            while held:
                held = bool(os.read(self._bell, 16))
        with suppress(FileNotFoundError), open(f"{self.folder}/status", "rb", buffering=0) as file:
            lines = file.read().split(b"\n")[:-1]
            numbers = [int(line) for line in lines if line.isdigit()]
            self.wrapper, self.pid, self.status = [*numbers, None, None, None][:3]
            self.problem = "" if numbers else b"".join(lines).decode(errors="replace")
        self.running = held and self.status is None

    def silent_for(self) -> float:
        """How long it has run without output, as its files tell a daemon that has just picked it up."""
        if not self.running or any(spool.waiting() for spool in self.spools.values()):
            return 0.0
        written = max(os.lstat(f"{self.folder}/{name}").st_mtime for name in os.listdir(self.folder))
        return max(time.time() - written, 0.0)

    async def changed(self) -> None:
        await anyio.wait_readable(self._bell)

    async def end_tree(self, grace: float) -> None:
        await tree.end(self.wrapper, os.path.basename(self.folder), grace)

    def close(self) -> None:
        """Let go of the command, and leave it to the next daemon."""
        for spool in self.spools.values():
            spool.close()
        os.close(self._bell)

    def release(self) -> None:
        """Stop reading for good. Processes left in the background keep running."""
        try:
            for spool in self.spools.values():
                with suppress(BlockingIOError):
                    if not os.read(spool.fd, 1):
                        continue
                with suppress(OSError):
                    launch.discard_output(spool.fd)
        finally:
            self.close()

    def remove(self) -> None:
        """End the wrapper and delete the folder."""
        self.kill_wrapper()
        _delete(self.folder)

    def kill_wrapper(self) -> None:
        if self.wrapper and tree.is_wrapper(self.wrapper, os.path.basename(self.folder)):
            tree.send([self.wrapper], signal.SIGKILL)
