"""Read-only JSON files that mirror the ledger, such as `queues/<id>.json`."""

import os
import time
from contextlib import suppress

import anyio

from monitord.errors import Refused
from monitord.paths import Paths, make_folder, replace_file
from monitord.storage.disk import is_full
from monitord.storage.ledger import Ledger, read_only

_DELAY = 0.25
_ON_A_FULL_DISK = 2.0
_BYTES_A_SECOND = 6 << 20  # Else filling a queue would cost the square of its length.

View = tuple[str, str]  # A folder and a session's id.


class Views:
    def __init__(self, paths: Paths, ledger: Ledger) -> None:
        self._paths, self._ledger = paths, ledger
        self._queries: dict[str, str] = {}
        self._stale: set[View] = set()
        self._resting: dict[View, float] = {}
        self._bell = anyio.Event()

    def define(self, folder: str, query: str) -> None:
        """`query` takes a session id and gives the file's JSON text, or no row if there should be no file.

        SQLite builds the text in a worker thread, so a long queue costs the loop nothing.
        """
        self._queries[folder] = query

    def touch(self, folder: str, session_id: str) -> None:
        def mark() -> None:
            self._stale.add((folder, session_id))
            self._bell.set()

        self._ledger.after_commit(mark, first=True)

    def touch_all(self, session_id: str) -> None:
        for folder in self._queries:
            self.touch(folder, session_id)

    async def run(self) -> None:
        while True:
            await self._bell.wait()
            await anyio.sleep(_DELAY)
            now = time.monotonic()
            self._resting = {view: until for view, until in self._resting.items() if until > now}
            with suppress(Refused):  # The ledger is damaged or gone, which ends the daemon.
                self._ledger.check()
                await self._flush(self._stale - self._resting.keys())

    async def flush(self) -> None:
        await self._flush(set(self._stale))

    async def _flush(self, stale: set[View]) -> None:
        self._stale -= stale
        try:
            if stale:
                resting, unwritten = await anyio.to_thread.run_sync(self._write, stale)
                self._resting |= resting | dict.fromkeys(unwritten, time.monotonic() + _ON_A_FULL_DISK)
                self._stale |= unwritten
        except BaseException:
            self._stale |= stale
            raise
        if not self._stale:
            self._bell = anyio.Event()

    def _write(self, stale: set[View]) -> tuple[dict[View, float], set[View]]:
        """Returns when each of the large ones may be written again, and those that the disk has no room for."""
        resting, unwritten = {}, set[View]()
        with read_only(self._ledger.path) as db:
            db.text_factory = bytes
            for view in stale:
                folder, session_id = view
                path = self._paths.join(folder, f"{session_id}.json")
                if not (row := db.execute(self._queries[folder], (session_id,)).fetchone()):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                elif unwritten or not _replace(path, row[0]):
                    unwritten.add(view)
                elif (rest := len(row[0]) / _BYTES_A_SECOND) > _DELAY:
                    resting[view] = time.monotonic() + rest
        return resting, unwritten


def _replace(path: str, content: bytes) -> bool:
    """False on a full disk. A view is only a copy, so it gets nothing from the reserve."""
    try:
        make_folder(os.path.dirname(path))
        replace_file(path, content)
    except OSError as error:
        if not is_full(error):
            raise
        return False
    return True
