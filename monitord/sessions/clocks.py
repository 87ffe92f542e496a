"""Carries awake time from one daemon to the next, and keeps the queues right when the wall clock jumps."""

from collections.abc import Callable
from contextlib import suppress

from monitord.awake import AwakeClock
from monitord.clock import MINUTE, Clock
from monitord.process.platform import boot_id
from monitord.storage.ledger import STORAGE_ERRORS, Ledger

# Only wakes and slots are for a time of day, and only until that has come. The `run_at` of any other message is its
# pace and its place in line. ?1 is the jump, and ?2 the time just before it.
_MOVES = """state IN ('queued', 'running') AND CASE WHEN origin IN ('wake', 'schedule')
    THEN ?1 < 0 AND run_at <= ?2 ELSE ?1 < 0 OR run_at > ?2 END"""


class Clocks:
    def __init__(
        self, ledger: Ledger, clock: Clock, awake: AwakeClock, queue_moved: Callable[[str], object]
    ) -> None:
        self._ledger, self._awake, self._queue_moved = ledger, awake, queue_moved
        self._epoch = f"{boot_id()} {type(clock).__qualname__}"  # Monotonic times compare only within one.
        self._saved_at = 0.0
        self.jumped_at = (
            0.0  # The awake time of the last jump. A file's time from before it cannot be trusted.
        )
        if row := ledger.one("SELECT * FROM clocks"):
            awake.known_skew, self.jumped_at = row["skew"], row["jumped_at"]
            if row["epoch"] == self._epoch and clock.monotonic() + row["offset"] >= row["saved_at"]:
                awake.offset = row["offset"]
            else:  # The time that the machine was off counts as awake, since no command ran through it.
                awake.offset = max(clock.now() - row["skew"], row["saved_at"]) - clock.monotonic()

    def look_for_jump(self) -> None:
        if self._awake.skew != self._awake.known_skew:
            with suppress(*STORAGE_ERRORS), self._ledger.transaction():
                pass  # `on_begin` does the work, and is called again by the next transaction if this one fails.

    def on_begin(self) -> None:
        """Runs first in each transaction, so that no time from after a jump is stored before it is dealt with."""
        awake = self._awake
        now, skew = awake.now(), awake.skew
        jump = skew - awake.known_skew
        if not jump and now - self._saved_at < MINUTE:
            return
        if jump:
            self._move_messages(jump, now + awake.known_skew)
        jumped_at = now if jump else self.jumped_at
        self._ledger.execute(
            "REPLACE INTO clocks VALUES (1, ?, ?, ?, ?, ?)", self._epoch, awake.offset, skew, now, jumped_at
        )

        def saved() -> None:
            awake.known_skew, self._saved_at, self.jumped_at = skew, now, jumped_at

        self._ledger.after_commit(saved, first=True)

    def _move_messages(self, jump: float, before: float) -> None:
        """`before` is what the wall clock would show without the jump."""
        moved = self._ledger.all(
            "UPDATE messages SET run_at = round(run_at + ?1, 3), created_at = round(created_at + ?1, 3)"
            f" WHERE {_MOVES} RETURNING session_id",
            jump,
            before,
        )
        # A retry may be for a limit's reset, which a sleep brings nearer. So it is only ever moved back.
        moved += self._ledger.all(
            "UPDATE messages SET failing_since = failing_since + ?1, retry_at = retry_at + min(?1, 0)"
            " WHERE state IN ('queued', 'running') AND failing_since NOT NULL RETURNING session_id",
            jump,
        )
        for session_id in {row[0] for row in moved}:
            self._queue_moved(session_id)
