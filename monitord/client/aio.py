"""The client for asyncio and trio."""

import _socket as socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import anyio
import anyio.lowlevel

from monitord.client.base import BaseClient
from monitord.client.connection import Connection
from monitord.client.methods import Awaiting, Duration, Time
from monitord.client.results import Json
from monitord.storage.async_files import read_log
from monitord.storage.reader import parse


class _AsyncConnection(Connection):
    async def _ready(self, sock: socket.socket, *, to_write: bool) -> None:
        with anyio.fail_after(sock.gettimeout()):
            await (anyio.wait_writable if to_write else anyio.wait_readable)(sock)

    async def _blocking[T](self, function: Callable[[], T]) -> T:
        """With a limiter of its own, so as not to use up the threads of the program or an embedded daemon."""
        return await anyio.to_thread.run_sync(
            function, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )


class AsyncClient(BaseClient, Awaiting):
    """`Client`, with coroutines. Tasks may share one, and any call may be cancelled."""

    _kind = _AsyncConnection

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def call(self, method: str, /, **params: Any) -> Any:
        """Call any socket method. Parameter names may be in snake_case."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self._connection() as connection:
            return await self._taker.calling(connection, method, self._params(method, params))

    async def events(
        self,
        session: str | None,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: Duration | Time | None = None,
        monitor: str | None = None,
        types: str | Sequence[str] = (),
        grep: str | None = None,
    ) -> AsyncIterator[Json]:
        """A session's events, as `monitord logs --json` gives them. With None, the daemon's own."""
        session = (await self.show_session(session))["id"] if session == "self" else session
        reader = await anyio.to_thread.run_sync(self._reader, session, tail, since, monitor, types, grep)
        async for block in read_log(reader, follow=follow):
            for event in parse(block):
                yield event
