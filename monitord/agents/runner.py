"""Carries out a turn for any agent, by the route that fits the moment."""

import os
import shlex
import time
from collections.abc import Awaitable, Callable, Mapping

import anyio
from msgspec.structs import replace

from monitord import limits, programs
from monitord.agents import steps, transcript
from monitord.agents.agent import Agent, Call, Conversation, Question, Route, Undelivered
from monitord.agents.conversations import WHOLE_FLAGS, Conversations
from monitord.agents.follow import follow
from monitord.agents.launch import Launcher, writable_by
from monitord.agents.typed import TypedTurns
from monitord.errors import Invalid, Refused
from monitord.paths import make_folder
from monitord.process.launch import Command
from monitord.process.sandbox import Sandbox
from monitord.sessions.caller import Caller
from monitord.sessions.core import Core
from monitord.sessions.job import Ending
from monitord.sessions.model import Json, Outcome, Session
from monitord.sessions.runners import Runner
from monitord.sessions.store import Setup
from monitord.sessions.turn import NotStarted, Turn, cut_short
from monitord.text import one_line

_HAND_OVER_WITHIN = 60.0


class AgentRunner(Runner):
    def __init__(self, core: Core, agent: Agent, conversations: Conversations, typed: TypedTurns) -> None:
        self._core = core
        self._agent = agent
        self._conversations = conversations
        self._typed = typed

    def check(self, setup: Setup, caller: Caller) -> Setup:
        env = self._core.environments.for_command(None, env=caller.env)
        conversation = Conversation("", setup.cwd, env, setup.options)
        if any("\0" in word for word in conversation.arguments):
            raise Invalid("--model or --agent-arg holds a NUL byte.")
        name, path = self._agent.name, env.get("PATH", os.defpath)
        if not (first := programs.find(name, path, ())):
            raise Refused(f"`{name}` is not on PATH.", f"Install {self._agent.title}, or use --exec.")
        own, writable = self._core.sessions.of_caller(caller, refresh=False), set[str]()
        if own and own.runner in self._conversations.agents:
            writable |= writable_by(self._conversations.agents[own.runner], self._conversations.of(own))
        chosen: Json = {"writable": sorted(writable)} if writable else {}
        if found := programs.find(name, path, writable | writable_by(self._agent, conversation)):
            chosen["program"] = found
        if not Launcher(self._agent, conversation._replace(options=setup.options | chosen)).program():
            chosen |= {"program": os.path.realpath(found or first), "programAt": self._trusted_until(caller)}
        launcher = Launcher(self._agent, conversation._replace(options=setup.options | chosen))
        if not launcher.program():
            raise Refused(f"No turn could start: {launcher.why_not()}.")
        return replace(setup, options=setup.options | chosen)

    def _trusted_until(self, caller: Caller) -> float:
        """A person vouches for a program as it is now. For anyone else it must be older than every session."""
        sessions, now = self._core.sessions, time.time()
        if caller.pid and not sessions.is_automatic(caller):
            return now
        return min([now, *(it.options.get("programAt", it.created_at) for it in sessions.all())])

    def env_owner(self, session: Session) -> str:
        return self._conversations.owner(session.id)

    def sandbox(self, session: Session) -> Sandbox | None:
        conversation, turn = self._conversations.of(session), self._core.turns.running(session.id)
        if not conversation.id and turn and turn.job:  # The id is only stored once the first turn has ended.
            conversation = conversation._replace(id=turn.job.progress.memo.get("conversation", ""))
        rules = self._agent.sandbox_rules(conversation)
        return rules.sandbox() if rules else None

    async def ready(self, session: Session) -> None:
        await self._route(session.id)
        self._typed.look(session.id)

    async def _route(self, session_id: str, prompt: str = "") -> Route:
        pause = 0.05
        while True:
            conversation = self._conversations.of(self._core.sessions.get(session_id))
            route = await self._agent.route(conversation, prompt) if conversation.id else "headless"
            if route != "wait":
                return route
            self._typed.look(session_id)
            await anyio.sleep(pause := min(pause * 1.5, 1))

    async def run(self, turn: Turn) -> Outcome:
        if "route" not in turn.notes:
            route = await self._route(turn.session_id, turn.prompt)
            conversation = self._prepare(turn.session)
            path = self._agent.transcript(conversation) if conversation.id else None
            # First, so that no later daemon sends it again.
            turn.note(route=route, transcript=path, offset=transcript.size(path))
            if route == "terminal":
                try:
                    await self._hand_over(turn, conversation)
                except Undelivered as error:
                    return Outcome("retry", error=str(error))
        if turn.notes["route"] == "terminal":
            return await follow(turn, self._agent, self._conversations)
        return await self._run_headless(turn)

    def _prepare(self, session: Session) -> Conversation:
        self._conversations.fix_environment(session)
        if (conversation := self._conversations.of(session)).id:
            presence = self._agent.presence(conversation)
            session = self._conversations.learn(session, presence.process if presence else None)
        return self._conversations.of(session)

    def _command(self, conversation: Conversation, call: Call, stdin: str = "") -> Command:
        launcher = Launcher(self._agent, conversation)
        if not (program := launcher.program()):
            raise NotStarted(launcher.why_not())
        return launcher.command([*program, *call.argv], call.cwd, call.env, stdin.encode())

    async def _hand_over(self, turn: Turn, conversation: Conversation) -> None:
        async def run(arguments: list[str]) -> None:
            command = self._command(conversation, Call(arguments, conversation.cwd, conversation.env))
            key = f"hand over {turn.id}"
            try:
                ending = await self._core.jobs.run(key, command, timeout=_HAND_OVER_WITHIN)
            finally:
                self._core.jobs.finish(key)
            # One that was killed may have got through.
            if ending.status and not ending.reason and not ending.signal:
                raise Undelivered(f"`{self._agent.name} {arguments[0]}` {_with_stderr(ending)}")

        await self._agent.hand_over(conversation, turn.prompt, run)

    def _headless_command(self, turn: Turn, conversation: Conversation) -> Command:
        agent, given = self._agent, Call([], conversation.cwd, {})
        if withheld := Launcher(agent, conversation).withheld():
            make_folder(folder := self._core.paths.log_folder(turn.session_id))
            given = agent.give_commands(conversation, withheld, os.path.join(folder, "variables.sh"))
        own = {name: value for name, value in turn.env.items() if name.startswith("MONITORD_")}
        options = conversation.options | {
            "settings": [*conversation.options.get("settings", ()), *given.argv]
        }
        argv = agent.headless(conversation._replace(options=options), turn.notes["route"])
        env = {**agent.patience, **conversation.env, **given.env, **own}
        return self._command(conversation, Call(argv, conversation.cwd, env), turn.prompt)

    async def _run_headless(self, turn: Turn) -> Outcome:
        agent, conversation = self._agent, self._conversations.of(turn.session)
        if turn.job and turn.job.attach():
            command = Command("false", conversation.cwd, {})  # It has started, so it is only joined.
        else:
            command = self._headless_command(turn, conversation)

        def parse(state: Json, line: str) -> list[Json]:
            events = [steps.fold(state, step) for step in steps.steps_of(line, agent.read_output)]
            return [event for event in events if event]

        ending = await turn.run_command(command, parse)
        state = dict(ending.memo)
        # A first turn that did nothing starts afresh, rather than leave its prompt twice in the history.
        if not conversation.id and state.get("conversation"):
            conversation = conversation._replace(id=state["conversation"])
            if state.get("acted") or ending.status == 0:
                self._conversations.update(turn.session_id, {"agentSessionId": conversation.id})
        if conversation.id:
            await self._read_transcript(turn, conversation, state)
        return _outcome(state, ending, agent.read_stderr(ending.stderr))

    async def _read_transcript(self, turn: Turn, conversation: Conversation, state: Json) -> None:
        agent, offset = self._agent, turn.notes["offset"]
        path = agent.transcript(conversation)
        offset = 0 if transcript.is_replaced(turn.notes.get("transcript"), path) else offset
        while agent.only_in_transcript and (lines := transcript.forwards(path, offset)):
            offset = lines[-1][1]
            for _, _, line in lines:
                for step in steps.steps_of(line, agent.read_transcript):
                    if step["kind"] in agent.only_in_transcript:
                        steps.fold(state, step)
            await anyio.sleep(0)
        turn.note(seen=transcript.size(path), transcript=path)

    async def judge(
        self,
        session: Session,
        run: Callable[[Command], Awaitable[Ending]],
        *,
        env: dict[str, str],
        instructions: str,
        question: str,
        schema: Json,
    ) -> str:
        """Ask the session's model, outside its history and without tools. The agent's own `env` has the login."""
        agent, conversation = self._agent, self._conversations.of(session)
        folder = self._core.paths.join("judge")
        make_folder(folder)
        call = agent.ask(conversation, Question(instructions, schema, folder))
        call = call._replace(
            env={**call.env, **{it: env[it] for it in (limits.LIMITS, limits.UMASK) if it in env}}
        )
        try:
            command = self._command(conversation, call, question)
        except NotStarted as error:
            raise RuntimeError(str(error)) from None
        ending = await run(command)
        answer = agent.read_answer(ending.stdout)
        if ending.status != 0 or ending.reason:
            # Claude Code puts its errors on stdout.
            raise RuntimeError(
                f"`{agent.name}` {_with_stderr(ending._replace(stderr=answer or ending.stderr))}"
            )
        return answer

    def describe(self, session: Session) -> Json:
        conversation = Conversation(
            session.options.get("agentSessionId", ""), session.cwd, {}, session.options
        )
        variables = [f"{name}={value}" for name, value in session.options.get("variables", {}).items()]
        given = shlex.join([*variables, *conversation.arguments])
        return {
            "agentSessionId": conversation.id or None,
            "permissions": given or f"those in {self._agent.title}'s own settings",
        }

    def login_variables(self, env: Mapping[str, str]) -> list[str]:
        return [name for name in self._agent.login_variables(env) if env.get(name)]

    def warnings(self, session: Session) -> list[str]:
        agent, conversation, found = self._agent, self._conversations.of(session), []
        if not (launcher := Launcher(agent, conversation)).program():
            found.append(f"No turn can start while the session is closed: {launcher.why_not()}.")
        later = self._core.environments.after_crash(self._conversations.owner(session.id))
        needed = agent.login_variables(conversation.env, conversation.arguments)
        if lost := [name for name in needed if conversation.env.get(name) and name not in later]:
            found.append(
                f"After a reboot, a turn would lack {', '.join(lost)} and so its login. Log in with"
                f" {agent.title} itself, or put NAME=value lines in {self._core.paths.join('env')}."
            )
        if conversation.private_arguments:
            found.append(
                f"After a reboot, a turn would lack those of {agent.title}'s options that may hold a secret"
                f" ({WHOLE_FLAGS}). Put them in its own settings file."
            )
        return found


def _with_stderr(ending: Ending) -> str:
    said = one_line(ending.stderr[-300:], 300)
    return ending.summary + (f": {said}" if said else "")


def _outcome(state: Json, ending: Ending, from_stderr: list[Json]) -> Outcome:
    for step in from_stderr:
        if step["kind"] != "error" or (ending.status and not state.get("error")):
            steps.fold(state, step)
    if ending.status != 0 and not state.get("error"):
        steps.fold(state, {"kind": "error", "text": f"it {_with_stderr(ending)}"})
    outcome = steps.outcome(state, route="headless", exitCode=ending.status, signal=ending.signal)
    if not (cut := cut_short(ending)):
        return outcome
    # Codex and opencode wait out a dead network or a rate limit by themselves, for as long as they are let.
    status = "retry" if ending.reason == "timeout" and not state.get("acted") else cut.status
    return replace(outcome, status=status, error=cut.error, details=outcome.details | cut.details)
