"""The blocking client."""

from collections.abc import Iterator, Sequence
from typing import Any

from monitord.client.base import BaseClient
from monitord.client.connection import run_blocking
from monitord.client.methods import Blocking, Duration, Time
from monitord.client.results import Json
from monitord.storage.reader import parse


class Client(BaseClient, Blocking):
    """Calls the daemon, and starts it if need be. Threads may share one."""

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, method: str, /, **params: Any) -> Any:
        """Call any socket method. Parameter names may be in snake_case."""
        with self._connection() as connection:
            return run_blocking(self._taker.calling(connection, method, self._params(method, params)))

    def events(
        self,
        session: str | None,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: Duration | Time | None = None,
        monitor: str | None = None,
        types: str | Sequence[str] = (),
        grep: str | None = None,
    ) -> Iterator[Json]:
        """A session's events, as `monitord logs --json` gives them. With None, the daemon's own."""
        session = self.show_session(session)["id"] if session == "self" else session
        reader = self._reader(session, tail, since, monitor, types, grep)
        return (event for block in (reader.follow() if follow else reader.read()) for event in parse(block))
