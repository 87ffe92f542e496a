"""The socket methods about the daemon itself."""

import os
from collections.abc import Callable
from contextlib import suppress

import anyio

from monitord.client.wire import encode_env
from monitord.clock import iso
from monitord.errors import MonitordError, Refused, Restarting, Unreachable
from monitord.monitors.part import Monitors
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json
from monitord.sessions.operations import Params, operation
from monitord.storage.ledger import STORAGE_ERRORS
from monitord.version import VERSION


class Stop(Params, frozen=True):
    kill: bool = False


class Control:
    def __init__(self, core: Core, socket: str, backend: str, *, embedded: bool) -> None:
        self._core, self._socket, self._backend, self._embedded = core, socket, backend, embedded
        self.leaving = anyio.Event()
        self.homeless = anyio.Event()  # The ledger has been deleted or moved.
        self.was_stopped = False  # By `daemon stop`.
        self.reason: MonitordError = Unreachable("The daemon was stopped.", "Any command starts it again.")
        self.on_leave: Callable[[], object] = lambda: None

    def _check_standalone(self) -> None:
        if self._embedded:
            raise Refused(
                f"This daemon runs inside another program (pid {os.getpid()}).",
                "Stop or restart that program.",
            )

    @operation("daemon.status")
    def status(self, params: Params, caller: Caller) -> Json:
        core = self._core
        return {
            "pid": os.getpid(),
            "socket": self._socket,
            "version": VERSION,
            "backend": self._backend,
            "home": core.paths.home,
            "startedAt": iso(core.started_at),
            "embedded": self._embedded,
            "monitors": core.ledger.value("SELECT count(*) FROM monitors WHERE state = 'running'"),
            "turns": core.ledger.value(
                "SELECT count(*) FROM turns WHERE status = 'running' AND message_id NOT NULL"
            ),
        }

    @operation("daemon.stop")
    async def stop(self, params: Stop, caller: Caller) -> Json:
        """The reply's `monitors` and `turns` are those left running."""
        self._check_standalone()
        if params.kill:
            self._core.jobs.closing = True
            with suppress(*STORAGE_ERRORS):
                self._core.part(Monitors).stop_all()
            await self._core.jobs.stop_all()
        self.was_stopped = True
        self.leaving.set()
        return self.status(params, caller)

    @operation("daemon.handover")
    def handover(self, params: Params, caller: Caller) -> Json:
        """For the daemon that takes this one's place. The callers' environments reach it through the keeper."""
        self._check_standalone()
        self.reason = Restarting("The daemon is being replaced.", "Try again.")
        self.on_leave()
        self.leaving.set()
        with suppress(OSError):
            self._core.keeper.mend()
        return {"own": encode_env(os.environ), "backend": self._backend}
