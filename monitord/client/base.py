"""What the two clients share."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from monitord.client.connection import Connection
from monitord.client.methods import Duration, Methods, Path, Time, to_params
from monitord.client.taking import Taker
from monitord.clock import parse_since
from monitord.paths import Paths
from monitord.storage.filters import Filter
from monitord.storage.reader import LogReader

_MOST_IDLE = 8

# The state folder and the session whose Python runner is calling. Descent cannot tell, as it has no process.
IN_TURN = ContextVar[tuple[str, str] | None]("monitord turn", default=None)


class BaseClient(Methods):
    _kind = Connection

    def __init__(
        self,
        home: Path | None = None,
        *,
        start: bool = True,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """`env` and `cwd` are what commands run with. They default to this process's at the time of each call.

        Without `start`, a call that finds no daemon raises `Unreachable`.
        """
        self.paths = Paths(home)
        self._start, self._env, self._cwd = start, env, os.fspath(cwd) if cwd else None
        self._idle: list[Connection] = []
        self._taker = Taker()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        """Each call under way has its own, so one that waits holds up no other."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._kind(self.paths, start=self._start, env=self._env, cwd=self._cwd)
        try:
            yield connection
        finally:
            if len(self._idle) < _MOST_IDLE:
                self._idle.append(connection)
            else:
                connection.close()

    def _params(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a Python runner sends is from its session, so that the brake counts it."""
        params = to_params(arguments)
        if method == "sessions.send" and (turn := IN_TURN.get()) and turn[0] == self.paths.home:
            params.setdefault("from", turn[1])
        return params

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _reader(
        self,
        session: str | None,
        tail: int | None,
        since: Duration | Time | None,
        monitor: str | None,
        types: str | Sequence[str],
        grep: str | None,
    ) -> LogReader:
        wanted = Filter(monitor, [types] if isinstance(types, str) else types, grep)
        after = None if since is None else parse_since(to_params({"since": since})["since"], time.time())
        return LogReader(self.paths, session, wanted, tail=tail, since=after)
