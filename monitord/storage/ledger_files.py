"""The ledger's three files: keeping room in them, and noticing when something else has changed them."""

import os
import sqlite3
from contextlib import ExitStack, closing, suppress

from monitord.errors import Refused
from monitord.storage.disk import Disk, Priority, create
from monitord.storage.fsync import full_fsync

_MAGIC = b"SQLite format 3\0"
_SUFFIXES = ("", "-wal", "-shm")
_SMALLEST_WAL = 512 << 10


class Damaged(Refused):
    """The ledger cannot be trusted, so nothing more is stored in it."""


def damaged(path: str, how: object) -> Damaged:
    return Damaged(f"{path} is damaged: {how}.", "Restore it, or move it away to start anew.")


def size_of(db: sqlite3.Connection, pages: str = "page_count") -> int:
    return int(db.execute(f"PRAGMA {pages}").fetchone()[0] * db.execute("PRAGMA page_size").fetchone()[0])


def create_files(path: str, disk: Disk) -> None:
    """SQLite would make them too, but its error does not say when an inode was lacking."""
    for suffix in _SUFFIXES:
        disk.insist(create, path + suffix, priority=Priority.LEDGER)


class LedgerFiles:
    """Close this only after `db`. Closing any descriptor of a file drops the whole process's locks on it."""

    def __init__(self, path: str, db: sqlite3.Connection, disk: Disk) -> None:
        self._path, self._db, self._disk = path, db, disk
        with ExitStack() as undo:
            self._main = self._open(path, os.O_RDWR, undo)
            self.wal = self._open(f"{path}-wal", os.O_RDWR, undo)
            self._folder = self._open(os.path.dirname(path), os.O_RDONLY, undo)
            self._inodes = {path + suffix: os.stat(path + suffix).st_ino for suffix in _SUFFIXES}
            self._size = os.fstat(self._main).st_size
            self.close = undo.pop_all().close

    @staticmethod
    def _open(path: str, flags: int, undo: ExitStack) -> int:
        fd = os.open(path, flags)
        undo.callback(os.close, fd)
        return fd

    def make_room(self, size: int, attempt: int) -> None:
        """After a commit of about this size has found the disk full: empty the journal, and then lengthen it."""
        self._disk.allocate(self._main, size_of(self._db), Priority.LEDGER)
        with suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        used = os.fstat(self.wal).st_size if attempt else 0
        self._disk.allocate(self.wal, used + size + (_SMALLEST_WAL << attempt), Priority.LEDGER)
        if attempt:  # The journal's index may have to grow as well.
            self._disk.leave_room(Priority.LEDGER)

    def _is_ours(self, path: str) -> bool:
        try:
            return os.stat(path).st_ino == self._inodes[path]
        except FileNotFoundError:
            return False

    def in_place(self) -> bool:
        """SQLite goes on writing to a file that has been deleted, and it would all be lost at the end."""
        return all(map(self._is_ours, self._inodes))

    def damage(self) -> str | None:
        """What a glance shows. SQLite would not see it for as long as it has the pages in memory."""
        before, self._size = self._size, os.fstat(self._main).st_size
        if self._size < before and self._size < size_of(self._db):
            return "it was cut short"
        return None if os.pread(self._main, len(_MAGIC), 0) == _MAGIC else "its start was overwritten"

    def rescue(self) -> str:
        """Copy all that the open connection holds to a new file, and return its path."""
        copy = f"{self._path}.rescued"
        with suppress(FileNotFoundError):
            os.unlink(copy)
        self._disk.insist(create, copy, priority=Priority.LEDGER)
        try:
            with closing(sqlite3.connect(copy)) as target:
                target.execute("PRAGMA journal_mode=OFF")
                self._db.backup(target)
            with open(copy, "rb") as file:
                full_fsync(file.fileno())
        except BaseException:
            os.unlink(copy)
            raise
        return copy

    def put_back(self, copy: str) -> bool:
        """Give the copy the ledger's name. False if another file has taken that."""
        taken = os.path.exists(self._path) and not self._is_ours(self._path)
        if not taken:
            os.replace(copy, self._path)
        for path in (self._path + suffix for suffix in _SUFFIXES[1:]):
            if not taken or self._is_ours(path):  # This journal would damage the other file.
                with suppress(FileNotFoundError):
                    os.unlink(path)
        full_fsync(self._folder)
        return not taken
