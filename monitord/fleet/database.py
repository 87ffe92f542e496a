"""One connection to the fleet's PostgreSQL, and errors that never give its address away."""

import logging
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, LiteralString

import anyio
import msgspec
import procrastinate
import psycopg
from procrastinate.jobs import Job
from procrastinate.manager import JobManager, get_channel_for_queues
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from monitord.errors import Invalid, Refused
from monitord.fleet import schema
from monitord.fleet.model import digest
from monitord.fleet.settings import DSN_VARIABLE

Row = dict[str, Any]

_LONGEST_WAIT, _SHORTEST_WAIT = 30.0, 5.0

# Without these, a cut cable would go unnoticed for hours.
_DEFAULTS = {
    "application_name": "monitord",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
# With a generic plan, procrastinate reads through an offline host's whole backlog for each job of any other.
_SESSION = """
SET search_path = monitord; SET synchronous_commit = on; SET default_transaction_isolation = 'read committed';
SET idle_in_transaction_session_timeout = '30s'; SET plan_cache_mode = force_custom_plan
"""

# libpq's own messages name the host, the user and the database, so only what they mean is passed on.
_LOGIN_CAUSES = {
    "password": "it did not accept the password, or none was given",
    "authentication failed": "it did not accept the login",
    "pg_hba.conf": "its pg_hba.conf does not allow this login",
    "does not exist": "the user or the database does not exist",
    "permission denied": "permission was denied",
    "invalid": "its address has an option with a wrong value",
    "certificate": "a TLS certificate was not accepted",
}
_CAUSES = {
    "resolve host": "its host name was not found",
    **_LOGIN_CAUSES,
    "ssl": "TLS could not be set up",
    "too many": "it has no connection to spare",
    "connection slots": "it has no connection to spare",
    "system is": "it is starting or stopping",
    "timeout": "it did not answer in time",
    "refused": "nothing listens at its address",
    "no such file": "nothing listens at its address",
}


class DatabaseDown(Refused):
    """The database cannot be used now. That may pass."""


class Denied(DatabaseDown):
    """The database answers, and refuses the login or a query. That lasts until somebody changes something."""


def _explain(error: BaseException) -> DatabaseDown:
    while not isinstance(error, psycopg.Error) and error.__cause__:
        error = error.__cause__
    fix = f"Check that it runs, and its address in {DSN_VARIABLE} or config.toml."
    if isinstance(error, psycopg.Error) and error.sqlstate:
        cause = f"it reported {type(error).__name__} (SQLSTATE {error.sqlstate})"
        if lasts := not isinstance(error, psycopg.OperationalError | psycopg.InternalError):
            fix = "Check that this user owns the schema `monitord`, and run `monitord fleet init`."
    else:
        said = str(error).lower()
        cause = next((cause for words, cause in _CAUSES.items() if words in said), "the connection failed")
        lasts = cause in _LOGIN_CAUSES.values()
    return (Denied if lasts else DatabaseDown)(f"The fleet's database cannot be used: {cause}.", fix)


class _OnConnection(procrastinate.PsycopgConnector):
    """Has procrastinate use one given connection, so that its queries can share a transaction with ours."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        super().__init__()
        self._connection = connection

    async def execute_query_all_async(self, query: LiteralString, **arguments: Any) -> list[Row]:
        return list(await self.execute_query_all_async_with_connection(self._connection, query, **arguments))

    async def execute_query_one_async(self, query: LiteralString, **arguments: Any) -> Row:
        return dict(await self.execute_query_one_async_with_connection(self._connection, query, **arguments))

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)


def queue_name(*words: str) -> str:
    """procrastinate makes a channel's name of it, and PostgreSQL leaves 40 bytes for that."""
    name = ":".join(words)
    return name if len(name) <= 40 else f"{name[:23]}~{digest(name)}"


def new_job(queue: str, task: str, body: object, **args: Any) -> Job:
    """The body is JSON in Base64: jsonb cannot hold a NUL, and psycopg takes a Python step for each escape."""
    args["body"] = b64encode(msgspec.json.encode(body)).decode()
    return Job(queue=queue, task_name=task, task_kwargs=args, lock=None, queueing_lock=None)


def opened(args: Any) -> tuple[Any, Any]:
    """A job's sender and its body, unchecked. Both are None if it is none of ours."""
    try:
        return args.get("sender"), msgspec.json.decode(b64decode(args["body"]))
    except AttributeError, KeyError, TypeError, ValueError, RecursionError, msgspec.DecodeError:
        return None, None


class Database:
    """Tasks may share one, if each uses it only within `transaction` or while it holds `lock`."""

    def __init__(self, connection: psycopg.AsyncConnection[Row]) -> None:
        self._connection = connection
        self.lock = anyio.Lock(fast_acquire=True)
        self.queue = JobManager(_OnConnection(connection))

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """There is no rollback: after an error the connection is closed."""
        async with self.lock:
            await self._connection.execute("BEGIN")
            try:
                yield
            except BaseException:
                self._connection.pgconn.finish()
                raise
            await self._connection.execute("COMMIT")

    async def all(self, query: LiteralString, *params: object) -> list[Row]:
        cursor = await self._connection.execute(query, params or None)
        return await cursor.fetchall() if cursor.description else []

    async def one(self, query: LiteralString, *params: object) -> Row | None:
        return next(iter(await self.all(query, *params)), None)

    async def listen(self, queues: Iterable[str]) -> None:
        for channel in get_channel_for_queues(queues):
            await self._connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))

    async def news(self) -> AsyncIterator[str]:
        """The queues that get a job, among those listened to."""
        async for notification in self._connection.notifies():
            yield notification.channel.partition("#")[2]

    async def make_schema(self) -> bool:
        return await schema.make(self)


@contextmanager
def answering_within(seconds: float = _LONGEST_WAIT) -> Iterator[None]:
    """TCP's own timeouts never fire behind a proxy that takes what it is sent and passes nothing on."""
    with anyio.move_on_after(min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT)) as scope:
        yield
    if scope.cancelled_caught:
        raise _explain(TimeoutError("timeout"))


def check_address(dsn: str) -> dict[str, Any]:
    try:
        if "\0" not in dsn:
            return {**_DEFAULTS, **conninfo_to_dict(dsn), "client_encoding": "utf8"}
    except psycopg.Error, UnicodeError:
        pass
    raise Invalid(
        "The address of the fleet's database is malformed.",
        "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with %-escapes for special characters.",
    )


@asynccontextmanager
async def connect(dsn: str, *, needs_schema: bool = True) -> AsyncIterator[Database]:
    """Whatever goes wrong with the database in the block comes out as `DatabaseDown`."""
    options = check_address(dsn)
    for library in ("psycopg", "procrastinate"):  # Their warnings quote libpq, and would go to stderr.
        logging.getLogger(library).setLevel(logging.CRITICAL + 1)
    try:
        connection = await psycopg.AsyncConnection.connect(**options, autocommit=True, row_factory=dict_row)
        try:
            database = Database(connection)
            with answering_within():
                await connection.execute(_SESSION)
                if needs_schema:
                    await schema.check(database)
            yield database
        finally:
            connection.pgconn.finish()
    except (psycopg.Error, procrastinate.exceptions.ConnectorException) as error:
        raise _explain(error) from None
