"""The brake for automatic work that takes no turn, such as a workflow whose command starts the next run.

Such starts are counted for each brake group, apart from its turns, and against the same limit.
"""

from monitord.clock import HOUR, iso
from monitord.sessions.caller import A_JOB
from monitord.sessions.core import Core
from monitord.sessions.model import Session
from monitord.sessions.store import DEFAULT_BRAKE

_MIGRATIONS = [
    """
    CREATE TABLE starts (brake_group TEXT NOT NULL, started_awake REAL NOT NULL);
    CREATE INDEX starts_by_group ON starts (brake_group, started_awake);
    CREATE INDEX starts_by_time ON starts (started_awake);
    """
]


class Starts:
    def __init__(self, core: Core) -> None:
        self._core = core
        core.ledger.migrate("starts", _MIGRATIONS)

    def claim(self, session: Session | None, what: str) -> float | None:
        """Count a start for the session, or with None for a job that has none. Call it in a transaction.

        If the brake is on, nothing is counted, a person is told, and the result is the awake time at which it lifts.
        """
        core, now = self._core, self._core.awake.now()
        group, limit = f"session {A_JOB}", DEFAULT_BRAKE
        if session:
            # A pull session has no limit only because whoever pulls paces its turns.
            group, limit = (
                session.brake_group,
                session.max_turns_per_hour or limit * (session.runner == "pull"),
            )
        if not limit:
            return None
        core.ledger.execute("DELETE FROM starts WHERE started_awake <= ?", now - HOUR)
        query = "SELECT started_awake FROM starts WHERE brake_group = ? ORDER BY 1 DESC LIMIT 1 OFFSET ?"
        if (oldest := core.ledger.value(query, group, limit - 1)) is None:
            core.ledger.execute("INSERT INTO starts VALUES (?, ?)", group, now)
            return None
        lifts_at = float(oldest) + HOUR + 0.001
        text = (
            f"The brake holds {what} until {iso(core.awake.to_wall(lifts_at))}, as {limit} workflow runs and"
            " schedules were started automatically within an hour. If they start each other in a loop, end the"
            " last with `monitord workflow cancel` or `monitord schedule remove`."
        )
        core.notices.add(
            session.id if session else None, "brake", text, once=f"starts {group}", again_after=HOUR
        )
        return lifts_at
