"""Notices the turns that people type, so that they count as turns.

The transcript is the only evidence. Hooks and the agent's own calls say when to look at it, so that no
session is polled unless it has a goal, which must be judged after a typed turn even where hooks do not run.
"""

from functools import partial

from msgspec.structs import replace

from monitord.agents import transcript
from monitord.agents.conversations import Conversations
from monitord.agents.follow import follow
from monitord.sessions.core import Core
from monitord.sessions.model import Outcome, Session

_AFTER_A_HOOK = (0.3, 1.0, 3.0)  # A hook runs before the agent writes the record that it announces.
_WITH_A_GOAL = 5.0


class TypedTurns:
    def __init__(self, core: Core, conversations: Conversations) -> None:
        self._core = core
        self._conversations = conversations
        self._followed: set[str] = set()

    def look(self, session_id: str, calling: bool = False) -> None:
        """Begin a turn if one has been typed since the last. `calling` means that the agent is making a request."""
        core = self._core
        session = core.sessions.find(session_id)
        if not session or session.state == "closed" or core.turns.running(session_id):
            return
        if not session.options.get("agentSessionId"):
            return
        agent, conversation = self._conversations.agents[session.runner], self._conversations.of(session)
        path = agent.transcript(conversation)
        seen, size = self._conversations.seen(session, path), transcript.size(path)
        if seen == size and not calling:
            return
        floor = seen if seen and seen <= size else 0
        presence = agent.presence(conversation)
        busy, last = bool(presence and presence.busy), agent.last_bound(conversation, floor)
        if last and last[1]["kind"] == "begin" and (busy or seen is not None):
            offset = last[0]
        elif busy and calling:
            offset = size  # Its first record is yet to be written.
        elif seen is not None and (begun := agent.last_bound(conversation, floor, "begin")):
            offset = begun[0]
        else:
            if seen is None or seen > size:
                self._conversations.update(session_id, {"seen": size, "transcript": path})
            return
        with core.ledger.transaction():
            session = self._conversations.learn(session, presence.process if presence else None)
            core.turns.begin(session).note(offset=offset, transcript=path)

    def look_soon(self, session_id: str) -> None:
        self.look(session_id)
        for delay in _AFTER_A_HOOK:
            self._core.timer.after(("typed", session_id, delay), delay, partial(self.look, session_id))

    def changed(self, session: Session) -> None:
        turn = self._core.turns.running(session.id)
        if turn and not turn.message_id and session.id not in self._followed:
            self._followed.add(session.id)
            self._core.spawn(self._follow, session.id, give_up=partial(self._give_up, session.id))
        self._watch_for_goal(session.id)

    def _watch_for_goal(self, session_id: str) -> None:
        core = self._core

        def look_again() -> None:
            self.look(session_id)
            self._watch_for_goal(session_id)

        if any(wait.kind == "goal" for part in core.parts for wait in part.waiting_on(session_id)):
            core.timer.after(("typed", session_id), _WITH_A_GOAL, look_again)

    async def _follow(self, session_id: str) -> None:
        core = self._core
        while (turn := core.turns.running(session_id)) and not turn.message_id:
            outcome = await follow(turn, self._conversations.agents[turn.session.runner], self._conversations)
            core.turns.end(turn, outcome if outcome.status == "done" else replace(outcome, status="failed"))
            self.look(session_id)
        self._followed.discard(session_id)

    def _give_up(self, session_id: str, cause: str) -> None:
        """Messages wait for a typed turn, so one that cannot be followed has to end."""
        if (turn := self._core.turns.running(session_id)) and not turn.message_id:
            path = turn.notes.get("transcript")
            turn.note(seen=transcript.size(path))
            self._core.turns.end(turn, Outcome("failed", error=f"monitord could not follow it ({cause})"))
        self._followed.discard(session_id)
