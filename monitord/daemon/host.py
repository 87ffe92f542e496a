"""A whole daemon as a context manager, for `daemon run` and for programs that embed one."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from monitord.client.aio import AsyncClient
from monitord.clock import Clock
from monitord.daemon.control import Control
from monitord.daemon.lock import FolderLock
from monitord.daemon.modules import ModuleConfig, Modules
from monitord.daemon.overview import Overview
from monitord.daemon.parts import fleet_parts, standard_parts
from monitord.daemon.server import Server
from monitord.errors import Invalid, Refused
from monitord.paths import Paths
from monitord.sessions.core import Core
from monitord.sessions.prune import PruneApi
from monitord.sessions.queue_api import QueueApi
from monitord.sessions.runners import CallableRunner, TurnFunction
from monitord.sessions.session_api import SessionApi
from monitord.storage.async_files import backend
from monitord.storage.disk import Priority
from monitord.storage.ledger import STORAGE_ERRORS


class Host:
    """A running daemon. Other processes reach it on the usual socket, and its own program through `client`."""

    def __init__(self, core: Core, control: Control, client: AsyncClient) -> None:
        self.core = core
        self.control = control
        self.client = client
        self.home = core.paths.home
        self.modules = core.part(Modules)


async def _leave_damaged(core: Core, control: Control, server: Server, error: Refused) -> None:
    """Nothing can be stored any more. Each caller and waiter gets the error, and so does the next start."""
    control.reason = error
    await server.wind_down(error)
    await core.notices.call_out("ledger", f"monitord has stopped. {error.cause} {error.fix or ''}".strip())
    control.leaving.set()


@asynccontextmanager
async def running(
    core: Core, lock: FolderLock, modules: Mapping[str, ModuleConfig] | None
) -> AsyncIterator[Host]:
    """Serve `core`, and close it afterwards."""
    embedded = core.embedded
    with ExitStack() as stack:
        stack.callback(core.close)
        socket = core.paths.socket()
        control = Control(core, socket, backend(), embedded=embedded)
        core.parts += standard_parts(core) + fleet_parts(core)
        apis = [
            control,
            SessionApi(core),
            QueueApi(core),
            PruneApi(core),
            Overview(core),
            *(api for part in core.parts for api in part.apis()),
        ]
        core.parts.append(loader := Modules(core, modules))
        for api in (*apis, *loader.apis()):
            core.operations.add(api)
        listen = partial(Server, core, socket, replaceable=not embedded)
        server = core.ledger.disk.insist(listen, priority=Priority.LEDGER)  # A socket takes an inode.
        stack.callback(server.close)
        control.on_leave = lambda: setattr(server, "refusal", control.reason)

        def mend() -> None:
            if lock.has_state():
                lock.mend()
                server.mend()
            else:  # Mending would put files in a folder that someone is deleting.
                core.patrols.clear()
                core.keeper.close(kill=True)
                control.homeless.set()

        core.ledger.has_home = lock.has_state
        core.patrols.append(mend)
        core.ledger.on_damage = lambda error: core.spawn(_leave_damaged, core, control, server, error)
        client = AsyncClient(core.paths.home, start=False)
        stack.callback(client.close)
        failure: Exception | None = None
        async with anyio.create_task_group() as core.tasks:
            try:
                core.start()
                core.spawn(server.serve)
                yield Host(core, control, client)
            except (
                Exception
            ) as error:  # Raised below, so that the caller gets its own exception and no group.
                failure = error
            await server.wind_down(control.reason)
            core.tasks.cancel_scope.cancel()
        with suppress(Refused, *STORAGE_ERRORS):
            await core.views.flush()
        if failure:
            raise failure


@asynccontextmanager
async def open_host(
    home: str | os.PathLike[str] | None = None,
    *,
    runners: Mapping[str, TurnFunction] | None = None,
    evaluators: Mapping[str, Callable[..., Any]] | None = None,
    modules: Mapping[str, ModuleConfig] | None = None,
    clock: Clock | None = None,
) -> AsyncIterator[Host]:
    """Run the whole daemon inside this program's anyio loop.

    `runners` and `evaluators` are Python callables by name, for `new_session(runner=…)` and
    `set_goal(evaluator=…)`. `modules` takes the place of the choice in `config.toml`.
    Watched commands keep running after the block, for the next host to pick up.
    """
    paths = Paths(home)
    if reserved := {"pull", "exec", "fleet", "claude", "codex", "opencode"} & set(runners or ()):
        raise Invalid(f"The runner name {min(reserved)!r} is monitord's own.", "Choose another.")
    with FolderLock(paths) as lock:
        core = Core(paths, clock or Clock(), embedded=True)
        core.runners |= {name: CallableRunner(function) for name, function in (runners or {}).items()}
        core.evaluators = evaluators or {}
        async with running(core, lock, modules) as host:
            yield host
