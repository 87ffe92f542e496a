"""The SQLite file that holds the truth about sessions, messages and everything that queues them.

Calls are synchronous, on the daemon's loop, and nothing awaits inside a transaction. So no task ever sees
another's half-done work, and state needs no lock.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NoReturn
from urllib.parse import quote

from monitord.errors import Refused
from monitord.storage.disk import Disk, Priority, create, is_full
from monitord.storage.fsync import full_fsync
from monitord.storage.ledger_files import Damaged, LedgerFiles, create_files, damaged, size_of

FORMAT = 1  # Of the `schemas` table, which holds the version of each component's tables.

# What a full disk, a failing one or a lack of descriptors raises. These pass, so work is tried again.
STORAGE_ERRORS = (OSError, sqlite3.OperationalError)

_PRAGMAS = (
    "fullfsync=ON",  # As in `full_fsync`. It covers checkpoints too, and does nothing but on macOS.
    "journal_mode=WAL",
    "synchronous=FULL",
    "foreign_keys=ON",
    "temp_store=MEMORY",
    "cache_spill=OFF",  # Only a commit then writes, so only a commit can find the disk full.
    "secure_delete=FAST",  # Some builds would write out each page that a deletion frees.
    f"journal_size_limit={5 << 20}",
)
_COMMIT_TRIES = 4

type _Step = tuple[
    str, Sequence[Sequence[object]]
]  # A statement, and each set of values that it was run with.


def _statements(script: str) -> Iterator[str]:
    """`executescript` would commit the migration's transaction first."""
    statement = ""
    for part in script.split(";"):
        statement += part + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _size(steps: list[_Step]) -> int:
    return sum(len(it) for _, rows in steps for row in rows for it in row if isinstance(it, str | bytes))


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
        self.on_damage: Callable[[Damaged], object] = lambda error: None
        self.on_put_back: Callable[[], object] = lambda: None
        self.has_home: Callable[[], bool] = lambda: True  # If not, nothing is put back.
        self.damage: Damaged | None = None
        self.disk = Disk(os.path.dirname(path))
        self._steps: list[_Step] = []  # Of the open transaction.
        self._frugal = False
        self.is_new = not os.path.exists(path)
        self.disk.insist(self._connect, priority=Priority.LEDGER)
        try:
            if not self.value("PRAGMA user_version"):
                with self.transaction():
                    self.execute(
                        "CREATE TABLE schemas (component TEXT PRIMARY KEY, version INTEGER NOT NULL)"
                    )
                    self.execute(f"PRAGMA user_version={FORMAT}")
        except BaseException:
            self.close()
            raise

    def _connect(self) -> None:
        create_files(self.path, self.disk)
        self._db = db = sqlite3.connect(self.path, isolation_level=None, cached_statements=256)
        db.row_factory = sqlite3.Row
        self._sync, self._frugal = True, False
        try:
            self._check_version("ledger", db.execute("PRAGMA user_version").fetchone()[0], FORMAT)
            if not size_of(db):
                db.execute("PRAGMA auto_vacuum=INCREMENTAL")
            for pragma in _PRAGMAS:
                db.execute(f"PRAGMA {pragma}")
            db.execute("PRAGMA user_version").fetchone()  # In a new ledger, this opens the journal.
            if os.path.exists(self._damage_mark):  # Reading it all takes too long to do at every start.
                if (found := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                    raise damaged(self.path, found.splitlines()[-1])
                os.unlink(self._damage_mark)
            self._files = LedgerFiles(self.path, db, self.disk)
        except BaseException as error:
            db.close()
            if type(error) is sqlite3.DatabaseError:
                raise damaged(self.path, error) from None
            raise

    @property
    def _damage_mark(self) -> str:
        return f"{self.path}.damaged"

    def _condemn(self, error: Damaged) -> NoReturn:
        if not self.damage:
            self.damage = error
            with suppress(OSError):
                self.disk.insist(create, self._damage_mark, priority=Priority.LEDGER)
            self.on_damage(error)
        raise error from None

    def check(self) -> None:
        """Raise unless what is stored now will be there for the next daemon. Files that were deleted are put back."""
        files = self._files
        if self.damage:
            raise self.damage.with_traceback(None)
        try:
            if how := files.damage():
                self._condemn(damaged(self.path, how))
            if files.in_place():
                return
            if not self.has_home():
                raise Refused(f"{os.path.dirname(self.path)} has been deleted or moved.", "Try again.")
            copy = files.rescue()
        except sqlite3.DatabaseError as error:
            self._raise(error)
        if not files.put_back(copy):
            self._condemn(
                Damaged(
                    f"{self.path} was replaced while the daemon ran. What it held is now in {copy}.",
                    "The next daemon uses the new file. To go back, stop it and move that copy over the new file.",
                )
            )
        self._db.close()
        files.close()
        try:
            self.disk.insist(self._connect, priority=Priority.LEDGER)
        except STORAGE_ERRORS as error:
            self._condemn(Damaged(f"{self.path} was deleted, and put back, but cannot be opened: {error}."))
        self.on_put_back()

    def _raise(self, error: sqlite3.DatabaseError) -> NoReturn:
        if type(error) is sqlite3.DatabaseError:  # Its subclasses are for all else.
            self._condemn(damaged(self.path, error))
        raise error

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
        if nested:
            self.execute("SAVEPOINT nested")
        else:
            self._begin(sync)
        self._depth += 1
        try:
            if not nested:
                self.on_begin()
            yield
            if nested:
                self.execute("RELEASE nested")
            else:
                self._commit()
        except BaseException:
            del self._after[callbacks:]
            if self._db.in_transaction:  # SQLite rolls back by itself on some errors, such as a full disk.
                for sql in ("ROLLBACK TO nested", "RELEASE nested") if nested else ("ROLLBACK",):
                    self.execute(sql)
            raise
        finally:
            self._depth -= 1
            if not nested:
                self._steps.clear()
        if not nested:
            due, self._after = self._after, []
            for _, callback in sorted(due, key=lambda entry: not entry[0]):
                try:
                    callback()
                except Exception as error:  # The commit stands, so its caller must not see a failure.
                    self._on_error(error)

    def _begin(self, sync: bool) -> None:
        self.check()
        if sync != self._sync:
            self.execute("PRAGMA synchronous=FULL" if sync else "PRAGMA synchronous=NORMAL")
            self._sync = sync
        if (
            self.disk.full != self._frugal
        ):  # On a full disk the journal is reused early, and not left to grow.
            self._frugal = self.disk.full
            self.execute(f"PRAGMA wal_autocheckpoint={64 if self._frugal else 1000}")
        self.execute("BEGIN")

    def _commit(self) -> None:
        """A commit that finds the disk full is rolled back. Nothing else writes, so its steps can be repeated."""
        for attempt in range(_COMMIT_TRIES):
            try:
                self._db.execute("COMMIT")
                return
            except sqlite3.DatabaseError as error:
                if not is_full(error) or attempt == _COMMIT_TRIES - 1:
                    self._raise(error)
                if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                    self.disk.note_full(error)
            self._db.rollback()
            self._files.make_room(_size(self._steps), attempt)
            self._db.execute("BEGIN")
            for sql, rows in self._steps:
                for row in rows:
                    self._db.execute(sql, row).fetchall()

    def sync(self) -> None:
        """Make every commit so far survive a power cut. That is all that `synchronous=FULL` adds in WAL mode."""
        if self.owes_sync:
            full_fsync(self._files.wal, data_only=True)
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
        try:
            cursor = self._db.execute(sql, params)
        except sqlite3.DatabaseError as error:
            self._raise(error)
        if self._depth:
            self._steps.append((sql, (params,)))
        return cursor

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        rows = list(rows)
        try:
            self._db.executemany(sql, rows)
        except sqlite3.DatabaseError as error:
            self._raise(error)
        if self._depth:
            self._steps.append((sql, rows))

    def one(self, sql: str, *params: object) -> sqlite3.Row | None:
        try:
            row: sqlite3.Row | None = self.execute(sql, *params).fetchone()
        except sqlite3.DatabaseError as error:
            self._raise(error)
        return row

    def all(self, sql: str, *params: object) -> list[sqlite3.Row]:
        try:
            return self.execute(sql, *params).fetchall()
        except sqlite3.DatabaseError as error:
            self._raise(error)

    def value(self, sql: str, *params: object) -> Any:
        """The first column of the first row, or None."""
        row = self.one(sql, *params)
        return None if row is None else row[0]

    def make_room(self, size: int) -> None:
        """Make sure that the journal can take this much, for a write that is no transaction."""
        self._files.make_room(size, 0)

    def close(self) -> None:
        with suppress(Refused, *STORAGE_ERRORS):
            self.check()
        self._db.close()
        self._files.close()
        with suppress(OSError):  # With the journal's space, which the next start will need.
            if self.disk.full:
                self.disk.refill()


@contextmanager
def read_only(path: str) -> Iterator[sqlite3.Connection]:
    """A connection of its own, for a long read in a worker thread. It never makes a file that has been deleted."""
    uri = f"file:{quote(os.fsencode(path))}?mode=rw"
    try:
        with closing(sqlite3.connect(uri, isolation_level=None, uri=True)) as db:
            db.execute("PRAGMA query_only=ON")
            db.execute("PRAGMA cache_size=-256")
            yield db
    except sqlite3.DatabaseError as error:
        if type(error) is sqlite3.DatabaseError:
            raise damaged(path, error) from None
        raise
