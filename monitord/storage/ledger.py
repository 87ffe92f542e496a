"""The SQLite file that holds the truth about sessions, messages and everything that queues them.

Calls are synchronous, on the daemon's loop, and nothing awaits inside a transaction. So no task ever sees
another's half-done work, and state needs no lock.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monitord.errors import Refused
from monitord.paths import private
from monitord.storage.fsync import full_fsync

FORMAT = 1  # Of the `schemas` table, which holds the version of each component's tables.

# What a full disk, a failing one or a lack of descriptors raises. These pass, so work is tried again.
STORAGE_ERRORS = (OSError, sqlite3.OperationalError)

_PRAGMAS = (
    "fullfsync=ON",  # As in `full_fsync`. It covers checkpoints too, and does nothing but on macOS.
    "journal_mode=WAL",
    "synchronous=FULL",
    "foreign_keys=ON",
    "temp_store=MEMORY",
)


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the migration's transaction first."""
    statement = ""
    for part in script.split(";"):
        statement += part + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


class Ledger:
    def __init__(self, path: str, on_error: Callable[[Exception], object]) -> None:
        self.path = path
        self._on_error = on_error
        self._depth = 0
        self._sync = True
        self.grouping = False  # While set, commits leave their sync to one later call of `sync`.
        self.owes_sync = False
        self._after: list[tuple[bool, Callable[[], object]]] = []
        self.on_begin: Callable[[], object] = lambda: None
        if not os.path.exists(path):
            os.close(private(path, os.O_WRONLY | os.O_CREAT))
        self._db = sqlite3.connect(path, isolation_level=None, cached_statements=256)
        self._db.row_factory = sqlite3.Row
        try:
            self._check_version("ledger", self.value("PRAGMA user_version"), FORMAT)
            for pragma in _PRAGMAS:
                self._db.execute(f"PRAGMA {pragma}")
            if not self.value("PRAGMA user_version"):
                with self.transaction():
                    self.execute(
                        "CREATE TABLE schemas (component TEXT PRIMARY KEY, version INTEGER NOT NULL)"
                    )
                    self.execute(f"PRAGMA user_version={FORMAT}")
        except BaseException as error:
            self.close()
            if type(error) is sqlite3.DatabaseError:
                raise Refused(
                    f"{path} is damaged: {error}.", "Restore it, or move it away to start anew."
                ) from None
            raise

    def _check_version(self, component: str, found: int, known: int) -> None:
        if found > known:
            raise Refused(
                f"{self.path} has {component} format {found}, and this monitord reads up to {known}.",
                "Upgrade monitord.",
            )

    def migrate(self, component: str, migrations: Sequence[str]) -> None:
        """Bring a component's tables up to date. Migration N is `migrations[N - 1]`; only ever append."""
        version = self.value("SELECT version FROM schemas WHERE component = ?", component) or 0
        self._check_version(component, version, len(migrations))
        if version < len(migrations):
            with self.transaction():
                for script in migrations[version:]:
                    for statement in _statements(script):
                        self.execute(statement)
                self.execute("REPLACE INTO schemas VALUES (?, ?)", component, len(migrations))

    @contextmanager
    def transaction(self, *, sync: bool = True) -> Iterator[None]:
        """All or nothing. Transactions nest, and the outermost decides `sync`.

        Without `sync` a commit survives a killed daemon, but a power cut only once a later one has synced.
        """
        nested, callbacks = self._depth > 0, len(self._after)
        if sync and self.grouping and not nested:
            sync, self.owes_sync = False, True
        if not nested and sync != self._sync:
            self._db.execute("PRAGMA synchronous=FULL" if sync else "PRAGMA synchronous=NORMAL")
            self._sync = sync
        self._db.execute("SAVEPOINT nested" if nested else "BEGIN")
        self._depth += 1
        try:
            if not nested:
                self.on_begin()
            yield
            self._db.execute("RELEASE nested" if nested else "COMMIT")
        except BaseException:
            del self._after[callbacks:]
            if self._db.in_transaction:  # SQLite rolls back by itself on some errors, such as a full disk.
                self._db.execute("ROLLBACK TO nested" if nested else "ROLLBACK")
                if nested:
                    self._db.execute("RELEASE nested")
            raise
        finally:
            self._depth -= 1
        if not nested:
            due, self._after = self._after, []
            for _, callback in sorted(due, key=lambda entry: not entry[0]):
                try:
                    callback()
                except Exception as error:  # The commit stands, so its caller must not see a failure.
                    self._on_error(error)

    def sync(self) -> None:
        """Make every commit so far survive a power cut. That is all that `synchronous=FULL` adds in WAL mode."""
        if self.owes_sync:
            with open(f"{self.path}-wal", "rb", buffering=0) as wal:  # SQLite holds no lock on this file.
                full_fsync(wal.fileno(), data_only=True)
            self.owes_sync = False

    @property
    def in_transaction(self) -> bool:
        return self._depth > 0

    def after_commit(self, callback: Callable[[], object], *, first: bool = False) -> None:
        """Call this once the open transaction has committed, or now if there is none.

        `first` is for callbacks that only bring memory in line with the ledger. They run before the
        others, which may start transactions of their own.
        """
        if self._depth:
            self._after.append((first, callback))
        else:
            callback()

    def execute(self, sql: str, *params: object) -> sqlite3.Cursor:
        return self._db.execute(sql, params)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._db.executemany(sql, rows)

    def one(self, sql: str, *params: object) -> sqlite3.Row | None:
        row: sqlite3.Row | None = self._db.execute(sql, params).fetchone()
        return row

    def all(self, sql: str, *params: object) -> list[sqlite3.Row]:
        return self._db.execute(sql, params).fetchall()

    def value(self, sql: str, *params: object) -> Any:
        """The first column of the first row, or None."""
        row = self.one(sql, *params)
        return None if row is None else row[0]

    def close(self) -> None:
        self._db.close()


@contextmanager
def read_only(path: str) -> Iterator[sqlite3.Connection]:
    """A connection of its own, for a long read in a worker thread."""
    db = sqlite3.connect(path, isolation_level=None)
    try:
        db.execute("PRAGMA query_only=ON")
        db.execute("PRAGMA cache_size=-256")
        yield db
    finally:
        db.close()
