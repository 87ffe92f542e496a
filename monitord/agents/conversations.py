"""Ties monitord's sessions to the agents' own, and keeps what is known of each in the session's options."""

import json
import os
import re
from collections.abc import Mapping

from monitord.agents import launch, processes, transcript
from monitord.agents.agent import Agent, Conversation
from monitord.agents.processes import Process
from monitord.sessions.caller import A_JOB, Caller
from monitord.sessions.core import Core
from monitord.sessions.model import Json, Session
from monitord.sessions.store import Setup

MIGRATIONS = [
    """
    -- Prevents a scan of all sessions at each call from an agent.
    CREATE INDEX sessions_by_conversation ON sessions (json_extract(options, '$.agentSessionId'));
    """
]

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")  # It goes into paths, patterns and command lines.
# Holds a session's flags with their secrets, among the agent's own variables, which stay in memory.
WHOLE_FLAGS = "MONITORD_AGENT_OPTIONS"


def _storable(value: object) -> bool:
    """A command line or a path may hold bytes that are not UTF-8."""
    return not re.search(r"\\udc[89a-f]", ascii(value))


class Conversations:
    def __init__(self, core: Core, agents: Mapping[str, Agent]) -> None:
        self._core = core
        self.agents = agents

    def of(self, session: Session) -> Conversation:
        # The agent's own environment is held apart from that of its commands, which may lack its login, and which
        # they can fill as they like.
        env = self._core.environments.for_command(session.id, self.owner(session.id))
        for agent in self.agents.values():
            for name in agent.leftovers:
                env.pop(name, None)
        # Only a session with `flags` has its environment from the agent's process, and not from a caller.
        held = env.pop(WHOLE_FLAGS, None)
        whole_flags = json.loads(held) if held and "flags" in session.options else ()
        env = session.options.get("variables", {}) | env
        return Conversation(
            session.options.get("agentSessionId", ""), session.cwd, env, session.options, whole_flags
        )

    def seen(self, session: Session, path: str | None) -> int | None:
        """The offset in the transcript at `path` up to which the session's turns are accounted for."""
        seen: int | None = session.options.get("seen")
        return 0 if seen and transcript.is_replaced(session.options.get("transcript"), path) else seen

    def owner(self, session_id: str) -> str:
        return f"agent of {session_id}"

    def find(self, agent: Agent, conversation_id: str) -> Session | None:
        session_id = self._core.ledger.value(
            "SELECT id FROM sessions WHERE json_extract(options, '$.agentSessionId') = ? AND runner = ?"
            " AND state != 'closed'",
            *(conversation_id, agent.name),
        )
        return self._core.sessions.find(session_id) if session_id else None

    def calling(self, caller: Caller) -> tuple[Agent, str, Process | None] | None:
        """The agent on whose behalf a request is made, with its id for the session, and its process."""
        env = caller.env or {}
        named = [agent for agent in self.agents.values() if _ID.fullmatch(env.get(agent.id_variable, ""))]
        if not named:
            return None
        # Nested agents inherit each other's variables.
        for process in processes.ancestors(caller.pid):
            for agent in self.agents.values():
                if (found := agent.identify(process, env)) and _ID.fullmatch(found):
                    return agent, found, process
                if process.is_named(agent.name):
                    return None
                if agent in named and process.runs_script(agent.name):  # As in `node /usr/bin/claude`.
                    return agent, env[agent.id_variable], process
        # What is left is a command that has outlived its agent, or whose ancestors are hidden.
        agent, *others = named
        conversation = Conversation(env[agent.id_variable], "", env, {})
        exists = self.find(agent, conversation.id) or os.path.exists(agent.transcript(conversation) or "")
        return (agent, conversation.id, None) if exists and not others else None

    def adopt(self, agent: Agent, conversation_id: str, caller: Caller) -> Session:
        sessions = self._core.sessions
        session_id, count, earlier = conversation_id, 1, None
        while found := sessions.find(session_id):  # Its earlier session was closed.
            count, earlier = count + 1, found
            session_id = f"{conversation_id}.{count}"
        closed = self._core.ledger.value(
            "SELECT id FROM sessions WHERE json_extract(options, '$.agentSessionId') = ? ORDER BY rowid DESC",
            conversation_id,
        )
        setup = Setup(agent.name, {"agentSessionId": conversation_id, "adopted": True}, caller.cwd or "/")
        return sessions.create(
            setup,
            id=session_id,
            env=caller.env,
            created_by=A_JOB if caller.descent else None,
            replaces=sessions.find(closed) if closed else earlier,
        )

    def update(self, session_id: str, changes: Json) -> Session:
        """Store options. `cwd` among them is the session's directory."""
        session = self._core.sessions.get(session_id)
        changes = {name: value for name, value in changes.items() if value is not None and _storable(value)}
        cwd, options = changes.pop("cwd", session.cwd), session.options | changes
        if (cwd, options) != (session.cwd, session.options):
            self._core.sessions.update(session_id, cwd=cwd, options=options)
        return self._core.sessions.get(session_id)

    def hold_environment(self, session: Session, process: Process | None) -> bool:
        """Keep the environment of an agent that a person started. Returns whether `process` is one."""
        env = process and processes.environment(process.pid)
        if not process or not env or env.get("MONITORD_SESSION_ID") == session.id:
            return False
        agent = self.agents[session.runner]
        env.pop(WHOLE_FLAGS, None)
        if session.options.get("adopted"):
            whole = agent.whole_flags(process)
            if whole and whole != agent.granted_by_process(process, env)["flags"]:
                env[WHOLE_FLAGS] = json.dumps(whole)
        self._core.environments.remember(self.owner(session.id), session.id, env)
        return True

    def fix_environment(self, session: Session) -> None:
        """Give an agent that has no environment of its own the session's, before its calls can change that."""
        environments, owner = self._core.environments, self.owner(session.id)
        if session.state == "closed" or owner in (owners := environments.owners_in(session.id)):
            return
        if session.id in owners:
            environments.copy(session.id, owner, session.id)
        else:  # Whoever made the session brought no environment.
            environments.remember(owner, session.id, environments.for_command(session.id))

    def withheld_from_servers(self, session: Session) -> Mapping[str, str]:
        """What the agent gives its shell commands, if it gives its MCP servers less."""
        agent = self.agents.get(session.runner)
        if agent and agent.withholds_from_servers(self.of(session)):
            return self._core.environments.held.get(self.owner(session.id), {})
        return {}

    def learn(self, session: Session, process: Process | None = None) -> Session:
        """Note what a person has granted the session, so that a headless turn gets the same."""
        started_by_person = self.hold_environment(session, process)
        agent, conversation, options = self.agents[session.runner], self.of(session), session.options
        path = agent.transcript(conversation)
        changes: Json = {"transcript": path, "seen": self.seen(session, path)}
        conversation = conversation._replace(options=options | {"transcript": path})
        if options.get("adopted") or options.get("settings"):
            changes |= agent.granted_in_transcript(conversation)
        elif "lastSettings" in options:
            settings = agent.granted_in_transcript(conversation).get("settings", [])
            if agent.is_narrowed(settings, options["lastSettings"]):
                arguments = processes.without_options(options.get("agentArgs", ()), agent.recorded_options)
                model = "" if "--model" in agent.recorded_options else None
                changes |= {"settings": settings, "agentArgs": arguments, "model": model}
        if process and started_by_person:
            if options.get("adopted"):
                changes |= agent.granted_by_process(process, conversation.env)
            if launch.is_program_of(agent, process.program):
                changes |= {"program": process.program, "programAt": self._start_of(session, process)}
        session = self.update(session.id, changes)
        # Narrowing its rights does not undo what a session has written.
        if rules := agent.sandbox_rules(self.of(session)):
            return self.update(
                session.id, {"writable": sorted({*options.get("writable", ()), *rules.writable})}
            )
        return session

    def _start_of(self, session: Session, process: Process) -> float:
        """The result varies by a little from call to call, which is not worth a write."""
        known, start = session.options.get("programAt", 0), processes.exact_start(process)
        return float(known if abs(known - start) < 0.05 else start)

    def note_own_turn(self, session: Session) -> None:
        """Remember what monitord's own arguments gave a session, so that a person's later change stands out."""
        if not session.options.get("adopted") and not session.options.get("settings"):
            granted = self.agents[session.runner].granted_in_transcript(self.of(session))
            self.update(session.id, {"lastSettings": granted.get("settings")})
