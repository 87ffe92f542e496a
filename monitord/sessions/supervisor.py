"""Runs the daemon's tasks, and decides what follows from an error that no caller will see.

The rules:

- An error that passes, such as a full disk, pauses the work. It is tried again for as long as that takes.
- Any other error ends the work after a few tries, and whoever waited on it is told.
- Either way a person gets a notice, and the daemon's log gets the traceback.
"""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from monitord.clock import HOUR, MINUTE
from monitord.storage.errors import describe, first_cause, is_transient
from monitord.text import printable
from monitord.timer import TRIES, Timer

type GiveUp = Callable[[str], object]  # Is given the cause, which completes "… because".


class Supervisor(ABC):
    tasks: TaskGroup  # Set by the host, before anything is spawned.
    timer: Timer

    def __init__(self) -> None:
        self._reported: dict[str, float] = {}

    @abstractmethod
    def record_error(self, kind: str, text: str, trace: str) -> None:
        """Store a notice of this kind, and the traceback behind it."""

    def spawn[*Args](
        self, function: Callable[[*Args], Awaitable[object]], *args: *Args, give_up: GiveUp | None = None
    ) -> None:
        """Run a task until it returns. If it raises it is run again, so it must pick up from the ledger.

        A task that someone waits on gives `give_up`, which ends its work and tells them. One without it is a
        service, such as the timer, and is always run again.
        """
        name = getattr(function, "__qualname__", None)
        self.tasks.start_soon(self._supervise, function, args, give_up, name=name)

    async def _supervise(
        self, function: Callable[..., Awaitable[object]], args: tuple[object, ...], give_up: GiveUp | None
    ) -> None:
        pause, tries = 0.25, TRIES
        while True:
            try:
                await function(*args)
                return
            except Exception as error:
                transient, cause = self.report(error), printable(describe(error))[:300]
            if give_up and not (tries := tries - (not transient)):
                try:
                    await self.persist(give_up, cause)
                except Exception as error:
                    self.report(error)
                return
            await anyio.sleep(pause := min(pause * 2, 2 if transient else MINUTE))

    async def persist[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Call something that writes, and if the disk is full, wait and call it again until it is not."""
        while True:
            try:
                return function(*args)
            except Exception as error:
                if not is_transient(error):
                    raise
                self.report(error)
            await anyio.sleep(0.5)

    def report(self, error: Exception) -> bool:
        """Tell a person of an error that no caller will see. Returns whether it is one that passes by itself."""
        transient, cause, now = is_transient(error), printable(describe(error))[:300], self.timer.awake.now()
        if now - self._reported.get(cause, 0) > HOUR:
            self._reported = {**dict(list(self._reported.items())[-100:]), cause: now}
            trace = printable("".join(traceback.format_exception(first_cause(error))))
            where = "The traceback is in `monitord logs --daemon`."
            if transient:
                kind = "storage"
                text = (
                    f"monitord had to pause work because {cause}. It goes on when it can, and drops nothing."
                )
            elif isinstance(first_cause(error), OSError):
                kind, text = "error", f"monitord could not do some work: {cause}. {where}"
            else:
                kind, text = "bug", f"monitord hit a bug ({cause}). {where}"
            self.timer.set(("report", cause), 0, lambda: self.record_error(kind, text, trace))
        return transient
