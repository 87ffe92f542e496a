"""`sessions prune`: deleting closed sessions, and giving their space back."""

import anyio

from monitord.clock import parse_duration
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.operations import Params, operation


class Prune(Params, frozen=True):
    older_than: str = "0s"


class PruneApi:
    def __init__(self, core: Core) -> None:
        self.core = core

    @operation("sessions.prune")
    async def prune(self, params: Prune, caller: Caller) -> list[str]:
        """Delete the sessions that have been closed for long enough, with their logs."""
        core = self.core
        before = core.clock.now() - parse_duration(params.older_than, "--older-than")
        pruned = [row[0] for row in core.ledger.all("SELECT id FROM sessions WHERE closed_at <= ?", before)]
        for session_id in pruned:
            if (session := core.sessions.find(session_id)) and session.closed_at:
                core.sessions.delete(session_id)
            await anyio.sleep(0)
        return pruned
