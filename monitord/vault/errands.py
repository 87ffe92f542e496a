"""Runs the worker from the daemon."""

import os
from contextlib import suppress

import anyio
import msgspec

from monitord.clock import HOUR, iso
from monitord.environment import harmless_part
from monitord.errors import BY_CODE, MonitordError, Refused
from monitord.interpreter import python_argv
from monitord.process.launch import Command
from monitord.sessions.core import Core
from monitord.sessions.model import new_id
from monitord.storage.async_files import open_file
from monitord.text import one_line
from monitord.vault import tasks
from monitord.vault.receipts import Store

_AT_ONCE = 4


class Interrupted(Refused):
    """The worker ended with no answer."""


class OutOfRoom(Refused):
    """The worker met an error that passes, such as a full disk."""


class Errands:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.state = Store(core.paths.join("vault"))
        self._replies = self.state.root / "replies"
        self._slots = anyio.Semaphore(_AT_ONCE)

    def start(self) -> None:
        with suppress(OSError):
            for reply in self._replies.iterdir():
                if reply.name not in self._core.jobs.known:
                    reply.unlink()
        if self.state.journal.exists():
            self._core.spawn(self._recover, give_up=self._not_recovered)

    async def ask(self, task: tasks.Task) -> bytes:
        """Carry out a task for a caller, and return its result as JSON."""
        key = new_id("vault")
        async with self._slots:
            try:
                result = await self.run(key, task)
            except anyio.get_cancelled_exc_class():
                if not isinstance(task, tasks.Save | tasks.Undo):  # Those run to their end, daemon or not.
                    self.forget(key)
                raise
            except Exception as error:
                self.forget(key)
                if isinstance(error, Interrupted) and isinstance(task, tasks.Undo):
                    await self._recover()
                raise
        self.forget(key)
        return result

    async def run(self, key: str, task: tasks.Task) -> bytes:
        """Until `forget(key)`, calling this again, in this daemon or the next, joins the same run."""
        core, reply = self._core, str(self._replies / key)
        request = tasks.Request(str(self.state.root), reply, iso(core.clock.now()), task)
        env = {**harmless_part(os.environ), "MONITORD_HOME": core.paths.home}
        python, *options = python_argv("monitord.vault.worker")
        argv = [python, "-X", "utf8", *options]
        command = Command.of(argv, "/", env, msgspec.json.encode(request))
        ending = await core.jobs.run(key, command, timeout=HOUR)
        if ending.status == 0:
            with suppress(FileNotFoundError):  # As after a power cut.
                return await _read(reply)
        if ending.status == 1 and ending.stdout:
            failure = msgspec.json.decode(ending.stdout, type=tasks.Failure)
            kind = OutOfRoom if failure.transient else BY_CODE.get(failure.code, MonitordError)
            raise kind(failure.cause, failure.fix)
        said = one_line(ending.stderr.strip().rpartition("\n")[2])
        cause = f"The vault's worker {ending.summary}{f': {said}' if said else ''}."
        raise Interrupted(cause, "No note was lost. Try again.")

    def forget(self, key: str) -> None:
        self._core.jobs.finish(key)
        self._core.ledger.after_commit(lambda: (self._replies / key).unlink(missing_ok=True))

    async def _recover(self) -> None:
        try:
            await self.ask(tasks.Recover())
        except MonitordError as error:
            self._not_recovered(error.cause)

    def _not_recovered(self, cause: str) -> None:
        text = f"A change to the vault was cut short, and the next request will try again to take it back. {cause}"
        self._core.notices.add(None, "vault", text, once="vault recovery", again_after=HOUR)


async def _read(path: str) -> bytes:
    file = await open_file(path)
    try:
        data: bytes = await file.read()
        return data
    finally:
        with anyio.CancelScope(shield=True):
            await (file.aclose() if isinstance(file, anyio.AsyncFile) else file.close())
