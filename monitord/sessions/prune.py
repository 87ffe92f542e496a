"""`sessions prune`: deleting closed sessions, and giving their space back."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched

import anyio

from monitord.clock import HOUR, parse_duration
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import dump
from monitord.sessions.operations import Params, operation
from monitord.storage import vacuum
from monitord.storage.ledger import STORAGE_ERRORS

_BATCH, _GROUP = 500, 16
_SLICE = 0.005  # How long one transaction may keep the loop, apart from its commit.
_STEPS_ON_A_FULL_DISK = 4  # The journal then has little room.
_PAUSE = 0.0005  # A call takes several rounds of the loop, and should not wait for a slice in each.


class Prune(Params, frozen=True):
    older_than: str = "0s"


class PruneApi:
    def __init__(self, core: Core) -> None:
        self.core = core
        self._one_at_a_time = anyio.Lock()

    @operation("sessions.prune")
    async def prune(self, params: Prune, caller: Caller) -> list[str]:
        """Delete the sessions that have been closed for long enough, with their logs.

        A session, or anything that a job has started, deletes only those that it made and that no brake counts.
        """
        core = self.core
        before = core.clock.now() - parse_duration(params.older_than, "--older-than")
        actor = core.sessions.actor(caller)
        async with self._one_at_a_time:
            pruned = self._choose(before, actor)
            children = vacuum.cascades(core.ledger, "sessions")
            for batch in batched(pruned, _BATCH, strict=False):
                # The logs go first, which makes room on a full disk. Until the rows go, nobody can take these ids.
                await core.logs.delete_many(batch)
                await self._in_slices(self._forget(batch, children))
            await self._in_slices(self._forget_notices())
            with suppress(*STORAGE_ERRORS):  # With no room for that, the ledger reuses its free pages.
                vacuum.make_shrinkable(
                    core.ledger, (core.ledger.disk.free() + core.ledger.disk.held // 2) // 2
                )
            await self._in_slices(vacuum.drop_free_pages(core.ledger))
            vacuum.empty_journal(core.ledger)
            core.ledger.disk.refill()
        return pruned

    def _choose(self, before: float, actor: str | None) -> list[str]:
        rows = self.core.ledger.all(
            "SELECT id FROM sessions WHERE closed_at <= ?1 AND (?2 IS NULL OR created_by = ?2 AND NOT EXISTS ("
            " SELECT 1 FROM turns WHERE session_id = sessions.id AND brake_group NOT NULL AND started_awake > ?3))"
            " ORDER BY rowid",
            *(before, actor, self.core.awake.now() - HOUR),
        )
        return [row[0] for row in rows]

    def _forget(self, batch: tuple[str, ...], children: list[tuple[str, str]]) -> Iterator[None]:
        core = self.core
        for group in batched(batch, _GROUP, strict=False):
            # A session may hold too many rows for one step.
            for table, column in children:
                of_group = f"{column} IN (SELECT value FROM json_each(?))"
                yield from vacuum.delete_rows(core.ledger, table, of_group, dump(group))
            for session_id in group:
                core.sessions.forget(session_id)
                core.logs.forget(session_id)
            yield

    def _forget_notices(self) -> Iterator[None]:
        """Those that a person has read, and that keep nothing from being said twice."""
        gone = "session_id NOT NULL AND NOT EXISTS (SELECT 1 FROM sessions WHERE id = notices.session_id)"
        ledger = self.core.ledger
        first, last = (ledger.value(f"SELECT {end}(seq) FROM notices") or 0 for end in ("min", "max"))
        for seq in range(first, last + 1, _BATCH):
            ledger.execute(
                "DELETE FROM notices WHERE seq >= ?1 AND seq < ?1 + ?2 AND read AND deliver_at IS NULL"
                f" AND once IS NULL AND {gone}",
                *(seq, _BATCH),
            )
            yield

    async def _in_slices(self, steps: Iterator[None]) -> None:
        """Run the steps in short transactions, and let the daemon's other work in between."""
        ledger, done = self.core.ledger, False
        while not done:
            with ledger.transaction(sync=False):
                until = time.monotonic() + _SLICE
                for count, _ in enumerate(steps, 1):
                    if time.monotonic() > until or (ledger.disk.full and count == _STEPS_ON_A_FULL_DISK):
                        break
                else:
                    done = True
            await anyio.sleep(_PAUSE)
