"""Tells the errors that pass by themselves, such as a full disk, from those that no retry can mend."""

import errno
import sqlite3

_ERRNOS = frozenset({
    errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO,  # The disk.
    errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN,  # What all programs share.
    errno.EINTR, errno.EBUSY,
})  # fmt: skip
_SQLITE_CODES = frozenset({
    sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_NOMEM,
})  # fmt: skip


def first_cause(error: BaseException) -> BaseException:
    """The error inside a task group's."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _sqlite_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_transient(error: BaseException) -> bool:
    """Whether work that raised this may succeed later with no change to it."""
    error = first_cause(error)
    if isinstance(error, OSError):
        return error.errno in _ERRNOS or isinstance(error, ConnectionError | TimeoutError)
    return _sqlite_code(error) in _SQLITE_CODES


def describe(error: BaseException) -> str:
    """Completes "… because"."""
    error = first_cause(error)
    number, code = getattr(error, "errno", None), _sqlite_code(error)
    if number in (errno.ENOSPC, errno.EDQUOT) or code == sqlite3.SQLITE_FULL:
        return "the disk is full"
    if number in (errno.EMFILE, errno.ENFILE):
        return "the daemon is out of file descriptors"
    if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return f"{error} (is the disk full?)"
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return f"the ledger is damaged ({error})"
    return (
        str(error)
        if isinstance(error, OSError) or is_transient(error)
        else f"{type(error).__name__}: {error}"
    )
