"""One connection to the fleet's PostgreSQL, its schema, and errors that never give its address away."""

import logging
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, LiteralString

import anyio
import msgspec
import procrastinate
import psycopg
from procrastinate.jobs import Job
from procrastinate.manager import JobManager, get_channel_for_queues
from procrastinate.schema import SchemaManager
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from monitord.errors import Invalid, Refused
from monitord.fleet.model import digest
from monitord.fleet.settings import DSN_VARIABLE

Row = dict[str, Any]

FORMAT = 1
_INIT_LOCK = 0x6D6F6E69746F7264  # "monitord"

# All in a schema of its own, so that another program's procrastinate in the same database is left alone.
_TABLES = f"""
CREATE TABLE format (version integer NOT NULL);
INSERT INTO format VALUES ({FORMAT});

CREATE TABLE hosts (
    name text PRIMARY KEY,
    identity text NOT NULL,
    process text NOT NULL,
    worker_id bigint REFERENCES procrastinate_workers ON DELETE SET NULL,
    heartbeat_at timestamptz NOT NULL,
    timeout interval NOT NULL,
    stopped boolean NOT NULL,
    pools text[] NOT NULL,
    profiles text[] NOT NULL,
    slots integer NOT NULL,
    version text NOT NULL
);

-- A job's row outlives procrastinate's, and prevents a submission that arrives twice from running twice.
CREATE TABLE jobs (
    id text PRIMARY KEY,
    job_id bigint UNIQUE,
    pool text NOT NULL,
    profile text NOT NULL,
    submitted_from text,
    submitter text,
    submitted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    state text NOT NULL DEFAULT 'waiting',
    attempts integer NOT NULL DEFAULT 0,
    host text,
    session text,
    error text,
    ended_at timestamptz
);
CREATE INDEX jobs_running ON jobs (host) WHERE state = 'running';
CREATE INDEX jobs_by_age ON jobs (ended_at);
"""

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
_CAUSES = {
    "password": "it did not accept the password, or none was given",
    "authentication failed": "it did not accept the login",
    "pg_hba.conf": "its pg_hba.conf does not allow this login",
    "does not exist": "the user or the database does not exist",
    "permission denied": "permission was denied",
    "resolve host": "its host name was not found",
    "invalid": "its address has an option with a wrong value",
    "certificate": "a TLS certificate was not accepted",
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


def _explain(error: BaseException) -> DatabaseDown:
    while not isinstance(error, psycopg.Error) and error.__cause__:
        error = error.__cause__
    if isinstance(error, psycopg.Error) and error.sqlstate:
        cause = f"it reported {type(error).__name__} (SQLSTATE {error.sqlstate})"
    else:
        said = str(error).lower()
        cause = next((cause for words, cause in _CAUSES.items() if words in said), "the connection failed")
    return DatabaseDown(
        f"The fleet's database cannot be used: {cause}.",
        f"Check that it runs, and its address in {DSN_VARIABLE} or config.toml.",
    )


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

    async def has_schema(self) -> bool:
        if not await self.one(
            "SELECT 1 FROM pg_tables WHERE schemaname = 'monitord' AND tablename = 'format'"
        ):
            return False
        found = [row["version"] for row in await self.all("SELECT version FROM format")]
        if found != [FORMAT]:
            raise Refused(
                f"The fleet's database has format {max(found, default=0)}, and this monitord reads {FORMAT}.",
                "Upgrade monitord.",
            )
        return True

    async def make_schema(self) -> bool:
        """Returns False if it was there already."""
        if not await self.one("SELECT 1 WHERE current_setting('server_encoding') = 'UTF8'"):
            raise Refused(
                "The fleet's database is not in UTF-8.", "Make one with `createdb -E UTF8 -T template0`."
            )
        async with self.transaction():
            await self.all("SELECT pg_advisory_xact_lock(%s)", _INIT_LOCK)
            if await self.has_schema():
                return False
            # IF NOT EXISTS would need the right to make schemas even where an administrator has made this one.
            if not await self.one("SELECT 1 FROM pg_namespace WHERE nspname = 'monitord'"):
                await self.all("CREATE SCHEMA monitord")
            await self.all(SchemaManager.get_schema())
            await self.all(_TABLES)
        return True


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
            await connection.execute(_SESSION)
            database = Database(connection)
            if needs_schema and not await database.has_schema():
                raise Refused("The fleet's database has no schema yet.", "Run `monitord fleet init` once.")
            yield database
        finally:
            connection.pgconn.finish()
    except (psycopg.Error, procrastinate.exceptions.ConnectorException) as error:
        raise _explain(error) from None
