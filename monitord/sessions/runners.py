"""What a runner is, and the two that need no agent: a shell command and a Python callable."""

import inspect
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio
from msgspec.structs import replace

from monitord.client.base import IN_TURN
from monitord.process.launch import Command
from monitord.process.sandbox import Sandbox
from monitord.sessions.caller import Caller
from monitord.sessions.confinement import Confinement
from monitord.sessions.model import Json, Outcome, Session
from monitord.sessions.turn import MAX_REPLY, Turn, cut_short
from monitord.text import clip, one_line

if TYPE_CHECKING:
    from monitord.sessions.store import Setup


class Runner:
    """Delivers messages to one kind of session."""

    def check(self, setup: Setup, caller: Caller) -> Setup:
        """Refuse or complete the setup of a new session. It may be used for many sessions."""
        return setup

    async def ready(self, session: Session) -> None:
        """Return when the session can take a turn. Until then its message can still be removed."""

    async def run(self, turn: Turn) -> Outcome:
        """Carry out the turn. It is cancelled at the turn's deadline, and when the daemon stops.

        After a restart, or if it raised a storage error, it is called again with `turn.resumed` set, and
        must then not deliver the prompt a second time.
        """
        raise NotImplementedError

    def describe(self, session: Session) -> Json:
        """More fields for `sessions show`."""
        return {}

    def warnings(self, session: Session) -> list[str]:
        """Why a later turn might not start, each with its fix."""
        return []

    def script(self, session: Session) -> str:
        """The shell text that each turn runs, if it is a user's."""
        return ""

    def env_owner(self, session: Session) -> str | None:
        """Whose environment its turns get, in `Environments`. None if they get none."""
        return None

    def sandbox(self, session: Session) -> Sandbox | None:
        """What the session's own shell commands may do, or None if nothing confines them."""
        return None

    def login_variables(self, env: Mapping[str, str]) -> list[str]:
        """The names in `env` that turns depend on for their login."""
        return []


class ExecRunner(Runner):
    async def run(self, turn: Turn) -> Outcome:
        session = turn.session
        script, no_sandbox = self.script(session), session.options.get("noSandbox", False)
        confinement = Confinement(turn.core, session, script, no_sandbox=no_sandbox)
        ending = await turn.run_command(
            confinement.apply(Command(script, session.cwd, turn.env, turn.prompt.encode()))
        )
        reply = ending.stdout.removesuffix("\n")
        if outcome := cut_short(ending):
            return replace(outcome, reply=reply)
        details = {"exitCode": ending.status, "signal": ending.signal}
        if ending.status == 0:
            return Outcome("done", reply, details=details)
        said = one_line(ending.stderr[-300:], 300)
        error = f"it {ending.summary}" + (f": {said}" if said else "")
        if note := confinement.note():
            error += f". {note.removesuffix('.')}"
        return Outcome(
            "retry" if ending.status == os.EX_TEMPFAIL else "failed", reply, error, details=details
        )

    def describe(self, session: Session) -> Json:
        return {"exec": self.script(session)}

    def script(self, session: Session) -> str:
        return str(session.options["exec"])

    def env_owner(self, session: Session) -> str:
        return session.id


class TurnRequest(NamedTuple):
    """What a Python runner is given."""

    session_id: str
    message_id: str
    origin: str
    conversation_id: str
    text: str
    prompt: str


TurnFunction = Callable[[TurnRequest], Awaitable[str | Outcome | None] | str | Outcome | None]


async def call_users(function: Callable[..., Any], argument: object) -> Any:
    """Call a user's function. One that is not `async def` may block, so it gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    # In a list, because trio refuses a coroutine as a thread's result, and a lambda may return one.
    (result,) = await anyio.to_thread.run_sync(lambda: [function(argument)], abandon_on_cancel=True)
    return await result if inspect.isawaitable(result) else result


class CallableRunner(Runner):
    def __init__(self, function: TurnFunction) -> None:
        self._function = function

    async def run(self, turn: Turn) -> Outcome:
        if turn.resumed:
            return Outcome("interrupted", error="its host stopped")
        message = turn.message
        request = TurnRequest(
            turn.session_id, message.id, message.origin, turn.conversation_id, message.text, turn.prompt
        )
        try:
            with IN_TURN.set((turn.core.paths.home, turn.session_id)):
                result = await call_users(self._function, request)
        except Exception as error:
            return Outcome("failed", error=one_line(f"it raised {error!r}", 500))
        if isinstance(result, Outcome):
            return result
        reply = "" if result is None else str(result).encode(errors="replace").decode()
        return Outcome("done", clip(reply, MAX_REPLY))
