"""The fleet's schema: making it, telling whether it fits this installation, and migrating it.

procrastinate ships a file for each change to its schema, but keeps no record of those that a database has had.
Format 2 adds that record. A database in format 1 shows what it has had by what it holds.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, LiteralString

from procrastinate.schema import SchemaManager

from monitord.errors import Refused

if TYPE_CHECKING:
    from monitord.fleet.database import Database

FORMAT = 2
_INIT_LOCK = 0x6D6F6E69746F7264  # "monitord"

# All in a schema of its own, so that another program's procrastinate in the same database is left alone.
_TABLES = """
CREATE TABLE format (version integer NOT NULL);
INSERT INTO format VALUES (1);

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

_TO_FORMAT_2 = """
CREATE TABLE migrations (name text PRIMARY KEY);
UPDATE format SET version = 2;
"""

# Format 1 was made with procrastinate 3.10 to 3.12. Each of their migrations, with how to tell that it was applied.
# The ones that are given as `false` only replace a function, and are applied again unless a later one was.
_SIGNS: dict[str, LiteralString] = {
    "03.11.00_01": "false",
    "03.12.00_01": "to_regtype('procrastinate_lock_mode') IS NOT NULL",
    "03.12.00_02": "false",
    "03.12.00_03": "to_regclass('procrastinate_jobs_todo_doing_lock_idx_v1') IS NOT NULL",
    "03.12.00_50": "to_regtype('procrastinate_job_to_defer_v1') IS NULL",
    "03.12.00_51": "to_regclass('procrastinate_jobs_id_lock_idx_v1') IS NULL",
}


class NeedsInit(Refused):
    """The database cannot be used until somebody runs `fleet init`."""


class Incompatible(Refused):
    """This installation cannot use the database, however long it waits."""


def _shipped() -> list[Path]:
    return sorted(Path(SchemaManager.get_migrations_path()).glob("*.sql"))


async def _format(database: Database) -> int | None:
    if not await database.one(
        "SELECT 1 FROM pg_tables WHERE schemaname = 'monitord' AND tablename = 'format'"
    ):
        return None
    found: int = max((row["version"] for row in await database.all("SELECT version FROM format")), default=0)
    if not 1 <= found <= FORMAT:
        raise Incompatible(
            f"The fleet's database has format {found}, and this monitord reads {FORMAT}.", "Upgrade monitord."
        )
    return found


async def _applied(database: Database, version: int) -> set[str]:
    """The names of the migrations that procrastinate's tables have had."""
    if version > 1:
        return {row["name"] for row in await database.all("SELECT name FROM migrations")}
    last = "03.10"
    for number, sign in _SIGNS.items():
        if await database.one(f"SELECT 1 WHERE {sign}"):
            last = number
    return {path.name for path in _shipped() if path.name[: len(last)] <= last}


async def _pending(database: Database, version: int) -> list[Path]:
    applied, shipped = await _applied(database, version), _shipped()
    if unknown := applied - {path.name for path in shipped}:
        raise Incompatible(
            f"The fleet's database is for procrastinate {_release(max(unknown))}, which is newer than this host's.",
            "Run `pip install --upgrade procrastinate` where monitord is installed.",
        )
    return [path for path in shipped if path.name not in applied]


def _release(migration: str) -> str:
    return ".".join(str(int(number)) for number in migration.split(".")[:2])


async def check(database: Database) -> None:
    if (version := await _format(database)) is None:
        raise NeedsInit("The fleet's database has no schema yet.", "Run `monitord fleet init` once.")
    if pending := await _pending(database, version):
        raise NeedsInit(
            f"The fleet's database was made for a procrastinate older than {_release(pending[-1].name)},"
            " which this host has.",
            "Run `monitord fleet init` once, to migrate it. That keeps all its messages and jobs.",
        )


async def _start_record(database: Database, applied: set[str]) -> None:
    await database.all(_TO_FORMAT_2)
    await database.all("INSERT INTO migrations SELECT unnest(%s::text[])", sorted(applied))


async def make(database: Database) -> bool:
    """Returns False if it was there already."""
    if not await database.one("SELECT 1 WHERE current_setting('server_encoding') = 'UTF8'"):
        raise Refused(
            "The fleet's database is not in UTF-8.", "Make one with `createdb -E UTF8 -T template0`."
        )
    async with database.transaction():
        await database.all("SELECT pg_advisory_xact_lock(%s)", _INIT_LOCK)
        if await _format(database):
            return False
        # IF NOT EXISTS would need the right to make schemas even where an administrator has made this one.
        if not await database.one("SELECT 1 FROM pg_namespace WHERE nspname = 'monitord'"):
            await database.all("CREATE SCHEMA monitord")
        await database.all(SchemaManager.get_schema())
        await database.all(_TABLES)
        await _start_record(database, {path.name for path in _shipped()})
    return True


async def migrate(database: Database) -> list[str]:
    """Returns the migrations that it applied. Each commits with its record, so a run that is cut short resumes."""
    done: list[str] = []
    while True:
        async with database.transaction():
            await database.all("SELECT pg_advisory_xact_lock(%s)", _INIT_LOCK)
            version = await _format(database)
            if not version or not (pending := await _pending(database, version)):
                return done
            if version == 1:
                await _start_record(database, await _applied(database, version))
            # A concurrent change of an index cannot be in a transaction. A plain one only makes workers wait.
            text = re.sub(r"\bINDEX\s+CONCURRENTLY\b", "INDEX", pending[0].read_text(encoding="utf-8"))
            await database.all(text)
            await database.all("INSERT INTO migrations VALUES (%s)", pending[0].name)
        done.append(pending[0].name)
