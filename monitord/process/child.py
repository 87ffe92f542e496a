"""A command under its wrapper, whether this daemon started it or an earlier one did."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import anyio

from monitord.process import launch, tree
from monitord.process.launch import Command, Insist
from monitord.process.platform import LISTS_CHILDREN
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


def _read_status(folder: str) -> tuple[list[int], dict[str, str]]:
    """The numbers that the wrapper has written, and the spawner's remarks by their first words."""
    with open(f"{folder}/status", "rb", buffering=0) as file:
        lines = file.read().decode(errors="replace").split("\n")[:-1]
    remarks = dict(line.partition(" ")[::2] for line in lines if not line.isdigit())
    return [int(line) for line in lines if line.isdigit()], remarks


def home_of_wrapper(folder: str) -> str | None:
    """The state folder of the live wrapper that a job's folder names."""
    import psutil

    with suppress(OSError, IndexError, psutil.Error):
        if tree.is_wrapper(wrapper := _read_status(folder)[0][0], os.path.basename(folder)):
            return psutil.Process(wrapper).environ().get("MONITORD_HOME")
    return None


class Child:
    __slots__ = (
        "_bell",
        "_waiting",
        "folder",
        "found_ended",
        "pid",
        "remarks",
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
        # `failed` has the errno and the reason if the wrapper could not be started, and `unmet` the limits it lacks.
        self.remarks: dict[str, str] = {}
        self._waiting: anyio.CancelScope | None = None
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
    def start(
        cls,
        folder: str,
        command: Command,
        spawner: Spawner,
        insist: Insist,
        on_prepared: Callable[[], object],
    ) -> Child:
        """`on_prepared` is called once the folder is whole, and before anything can run."""
        command = launch.as_launched(command, os.path.basename(folder), spawner.home)
        with ExitStack() as undo:
            undo.callback(_delete, folder)
            launch.prepare(folder, command, insist)
            child = cls(folder)
            undo.callback(child.close)
            resize_pipe(child._bell, 4096)
            on_prepared()
            launch.launch(folder, command, spawner)
            undo.pop_all()
        return child

    @classmethod
    def attach(cls, folder: str, on_never_ran: Callable[[], object] = lambda: None) -> Child | None:
        """Pick up the command in `folder`. None means that there is none, and the folder is then deleted.

        Before that, `on_never_ran` is called if the folder shows that its command never started.
        """
        if os.path.exists(f"{folder}/status"):
            with suppress(FileNotFoundError), ExitStack() as undo:
                child = cls(folder)
                undo.callback(child.close)
                child.refresh()
                child.found_ended = not child.running
                if child.running or child.wrapper:
                    undo.pop_all()
                    return child
                if child.is_whole():
                    on_never_ran()
        _delete(folder)
        return None

    def is_whole(self) -> bool:
        """False if someone has deleted files that the command needed, or that tell how it went."""
        with suppress(FileNotFoundError):
            names = set(os.listdir(self.folder))
            return names >= {"status", "stdin"} and not names.isdisjoint(
                ("command", "script")
            )  # As in format 1.
        return False

    def refresh(self) -> None:
        # The bell first: once that has no writer, the status file is final.
        held = True
        with suppress(BlockingIOError):
            while held:
                held = bool(os.read(self._bell, 16))
        try:
            numbers, self.remarks = _read_status(self.folder)
            self.wrapper, self.pid, self.status = [*numbers, None, None, None][:3]
        except FileNotFoundError:
            self.wrapper = self.wrapper or tree.find_wrapper(self.name)
        self.running = held and self.status is None

    def silent_for(self) -> float:
        """How long it has run without output, as its files tell a daemon that has just picked it up."""
        if not self.running or any(spool.waiting() for spool in self.spools.values()):
            return 0.0
        written = max(os.lstat(f"{self.folder}/{name}").st_mtime for name in os.listdir(self.folder))
        return max(time.time() - written, 0.0)

    @property
    def name(self) -> str:
        return os.path.basename(self.folder)

    async def changed(self, within: float | None = None) -> None:
        """Return when `refresh` may have news."""
        with anyio.move_on_after(within) as self._waiting:
            await anyio.wait_readable(self._bell)

    def nudge(self) -> None:
        """Mend what would keep the command's end from being noticed."""
        if self.running and not self.pid:
            tree.send(tree.wrappers_of(self.name), signal.SIGCONT)
        elif self.wrapper and tree.is_wrapper(self.wrapper, self.name):
            tree.send([self.wrapper], signal.SIGCONT)
        elif self._waiting:  # On macOS, a FIFO whose last writer is killed wakes no reader.
            self._waiting.cancel()

    async def members(self) -> list[int]:
        return await tree.members(self.wrapper, self.name)

    async def end_tree(self, grace: float) -> list[int]:
        """Returns the processes that live on."""
        self.nudge()
        return await tree.end(self.wrapper, self.name, grace)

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
        """Delete the folder and end the wrapper, or have it end with the last of what the command has left."""
        if not self._let_linger():
            self.kill_wrapper()
        _delete(self.folder)

    def _let_linger(self) -> bool:
        wrapper = self.wrapper if LISTS_CHILDREN and self.status is not None else None
        if wrapper and tree.is_wrapper(wrapper, self.name) and tree.descendants(wrapper, self.name):
            with (
                suppress(OSError),
                open(os.open(f"{self.folder}/release", os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo,
            ):
                fifo.write(b"\n")
                tree.send([wrapper], signal.SIGCONT)
                return True
        return False

    def kill_wrapper(self) -> None:
        tree.kill_wrapper(self.wrapper, self.name)
