"""The agents' part in a daemon: their runners, who `self` is, and what their hooks call."""

from functools import partial
from typing import Protocol, runtime_checkable

from monitord.agents import conversations
from monitord.agents.claude import Claude
from monitord.agents.conversations import Conversations
from monitord.agents.known import all_agents
from monitord.agents.processes import Process
from monitord.agents.runner import AgentRunner
from monitord.agents.typed import TypedTurns
from monitord.clock import HOUR, MINUTE, iso, span
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Message, Outcome, Session
from monitord.sessions.operations import Params, operation
from monitord.sessions.part import Part
from monitord.sessions.turn import Turn

_HELD_UP = 30 * MINUTE


class Hook(Params, frozen=True):
    typed: bool = False  # It runs for a prompt that a person gave.


@runtime_checkable
class NotesTypedPrompts(Protocol):
    """A part with something to add to prompts that monitord does not write."""

    def typed_note(self, conversation_id: str) -> str | None: ...


class Agents(Part):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        core.ledger.migrate("agents", conversations.MIGRATIONS)
        self.agents = all_agents()
        self.conversations = Conversations(core, self.agents)
        self._typed = TypedTurns(core, self.conversations)
        self._due: dict[str, str] = {}  # For each session, the message whose wait is being timed.
        for name, agent in self.agents.items():
            core.runners[name] = AgentRunner(core, agent, self.conversations, self._typed)

    def identify(self, caller: Caller) -> Session | None:
        if named := caller.get("MONITORD_SESSION_ID"):
            if (
                named.isascii()
                and (session := self.core.sessions.find(named))
                and session.runner in self.agents
            ):
                self.conversations.fix_environment(session)
            return None
        if not (calling := self.conversations.calling(caller)):
            return None
        agent, conversation_id, process = calling
        session = self.conversations.find(agent, conversation_id)
        session = self._heard_from(
            session or self.conversations.adopt(agent, conversation_id, caller), process
        )
        self.conversations.fix_environment(session)
        self._typed.look(session.id, calling=process is not None)
        return session

    def _heard_from(self, session: Session, process: Process | None) -> Session:
        if not self.core.turns.running(session.id):
            return self.conversations.learn(session, process)
        self.conversations.hold_environment(session, process)
        return session

    def changed(self, session_id: str) -> None:
        if (session := self.core.sessions.find(session_id)) and session.runner in self.agents:
            self.conversations.fix_environment(session)
            self._typed.changed(session)
            self._watch_for_hold_up(session)

    def _watch_for_hold_up(self, session: Session) -> None:
        """A message falls due by the wall clock, and its wait from then on counts in awake time."""
        core, key, upcoming = self.core, ("held up", session.id), self.core.turns.next(session)
        waiting = self._due.pop(session.id, None)
        if not upcoming or not (message := upcoming.message):
            core.timer.cancel(key)
        elif upcoming.at > core.clock.now():
            core.timer.set(key, upcoming.at, partial(self.changed, session.id))
        else:
            self._due[session.id] = message.id
            if waiting != message.id:
                core.timer.after(key, _HELD_UP, partial(self._tell_if_held_up, session.id, message.id))

    def _tell_if_held_up(self, session_id: str, message_id: str) -> None:
        """A terminal can sit at a question for ever, and the person may have walked away."""
        session, turn = self.core.sessions.find(session_id), self.core.turns.running(session_id)
        if not session or session.state != "open" or (turn and turn.message_id):
            return
        agent, conversation = self.agents[session.runner], self.conversations.of(session)
        if conversation.id and (presence := agent.presence(conversation)) and presence.busy:
            text = (
                f"Message {message_id} has been due for {span(_HELD_UP)}, but session {session_id} is busy in"
                f" {agent.title}. See whether it waits for an answer there."
            )
            self.core.notices.add(
                session_id, "turn.held", text, once=f"held {message_id}", messageId=message_id
            )

    def prompt_note(self, session: Session, message: Message) -> str | None:
        """A failed try may be in the history, and Claude Code drops a message that only repeats the last."""
        if not message or session.runner not in self.agents or not session.options.get("agentSessionId"):
            return None
        last = self.core.ledger.value(
            "SELECT message_id FROM turns WHERE session_id = ? AND message_id NOT NULL ORDER BY seq DESC LIMIT 1",
            session.id,
        )
        note = f"An earlier turn for this message did not succeed. This try is from {iso(self.core.clock.now())}."
        return note if last == message.id else None

    def turn_ended(self, turn: Turn, outcome: Outcome) -> None:
        session = turn.session
        if not (agent := self.agents.get(session.runner)):
            return
        session = self.conversations.update(
            session.id, {key: turn.notes.get(key) for key in ("seen", "transcript")}
        )
        if session.options.get("agentSessionId"):
            if turn.notes.get("route") == "headless":
                self.conversations.note_own_turn(session)
            self.conversations.learn(self.core.sessions.get(session.id))
        if outcome.denied and turn.message_id:
            rules = "; ".join(outcome.denied[:5])
            self.core.notices.add(
                session.id,
                "turn.denied",
                f"A turn of session {session.id} was denied a permission. To allow it, add {agent.rules_go}: {rules}",
                once=f"denied {session.id} {rules}",
                again_after=HOUR,
                messageId=turn.message_id,
            )

    @operation("agents.hook")
    def hook(self, params: Hook, caller: Caller) -> Json:
        """An agent has started, or has begun or ended a turn. This adopts no session."""
        if not (calling := self.conversations.calling(caller)):
            return {"sessionId": None, "note": None}
        agent, conversation_id, process = calling
        if session := self.conversations.find(agent, conversation_id):
            self._heard_from(session, process)
            self._typed.look_soon(session.id)
        parts = [part for part in self.core.parts if params.typed and isinstance(part, NotesTypedPrompts)]
        note = "\n\n".join(filter(None, (part.typed_note(conversation_id) for part in parts)))
        return {"sessionId": session and session.id, "note": note or None}

    @operation("agents.relay", waits=True)
    async def relay(self, params: Params, caller: Caller) -> Json | None:
        """The next post for the calling hook to write to its Claude Code's inbox. Null tells it to exit."""
        agent, _, process = self.conversations.calling(caller) or (None, None, None)
        return await agent.relays.wait(process.pid) if process and isinstance(agent, Claude) else None
