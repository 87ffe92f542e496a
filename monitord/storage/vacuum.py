"""Deleting much from the ledger a little at a time, and giving the space back to the disk."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from monitord.storage.ledger import STORAGE_ERRORS, Ledger

_INCREMENTAL = 2
_ROWS, _PAGES = 200, 64  # For each step.
_REBUILT_IN_MEMORY = 64 << 20


def cascades(ledger: Ledger, table: str) -> list[tuple[str, str]]:
    """Each table and column whose rows are deleted together with a row of `table`."""
    rows = ledger.all(
        'SELECT child.name, link."from" FROM pragma_table_list child, pragma_foreign_key_list(child.name) link'
        " WHERE link.\"table\" = ? AND link.on_delete = 'CASCADE' AND NOT child.wr",
        table,
    )
    return [(child, column) for child, column in rows]


def delete_rows(ledger: Ledger, table: str, condition: str, *params: object) -> Iterator[None]:
    """Each step deletes some of the rows. The caller may commit between any two."""
    sql = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT {_ROWS})"
    while ledger.execute(sql, *params).rowcount == _ROWS:
        yield


def drop_free_pages(ledger: Ledger) -> Iterator[None]:
    """Each step shortens the ledger a little. The caller may commit between any two."""
    while ledger.value("PRAGMA auto_vacuum") == _INCREMENTAL and ledger.value("PRAGMA freelist_count"):
        ledger.all(f"PRAGMA incremental_vacuum({_PAGES})")
        yield


@contextmanager
def _pragma(ledger: Ledger, name: str, value: object) -> Iterator[None]:
    before = ledger.value(f"PRAGMA {name}")
    ledger.execute(f"PRAGMA {name}={value}")
    try:
        yield
    finally:
        ledger.execute(f"PRAGMA {name}={before}")


def empty_journal(ledger: Ledger) -> None:
    """The ledger's file gets shorter only now. If a reader is in the way, a later commit does it."""
    with _pragma(ledger, "busy_timeout", 20), suppress(*STORAGE_ERRORS):
        ledger.all("PRAGMA wal_checkpoint(TRUNCATE)")


def make_shrinkable(ledger: Ledger, largest: float) -> None:
    """Rebuild a ledger that version 0.1 made, which cannot drop free pages, if it holds at most `largest` bytes.

    It is one step, as long as it takes to write all that the ledger holds twice.
    """
    if ledger.value("PRAGMA auto_vacuum") == _INCREMENTAL:
        return
    pages = ledger.value("PRAGMA page_count") - ledger.value("PRAGMA freelist_count")
    if (size := pages * ledger.value("PRAGMA page_size")) > largest:
        return
    ledger.make_room(size + size // 16)
    temp_store = "MEMORY" if size <= _REBUILT_IN_MEMORY else "FILE"
    with _pragma(ledger, "temp_store", temp_store), _pragma(ledger, "cache_spill", "ON"):
        ledger.execute("PRAGMA auto_vacuum=INCREMENTAL")
        ledger.execute("VACUUM")
    empty_journal(ledger)
