"""The interface that each agent's file fills in."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from monitord.agents import transcript
from monitord.agents.processes import Process
from monitord.agents.sandboxes import SandboxRules
from monitord.agents.steps import steps_of
from monitord.sessions.model import Json

Env = Mapping[str, str]

# How the next message reaches a session: not yet, through its open terminal, by a headless run, or by a headless
# run on the server that still has the session loaded.
Route = Literal["wait", "terminal", "headless", "server"]

# Runs a short command for an agent, and raises Undelivered if that fails.
RunCommand = Callable[[list[str]], Awaitable[None]]


class Undelivered(Exception):
    """The message certainly did not reach the agent, so it can be sent again."""


class Conversation(NamedTuple):
    """A session, as its agent knows it."""

    id: str  # Empty until the first turn.
    cwd: str
    env: Env
    options: Json  # The session's. docs/agents.md lists them.
    whole_flags: Sequence[str] = ()  # Its `flags` with their secrets, while those are in memory.

    @property
    def arguments(self) -> list[str]:
        """What a headless turn is given so that it has the session's model and permissions."""
        model = self.options.get("model")
        return [
            *([f"--model={model}"] if model else []),
            *(self.whole_flags or self.options.get("flags", ())),
            *self.options.get("agentArgs", ()),
            *self.options.get("settings", ()),
        ]

    @property
    def private_arguments(self) -> set[str]:
        return set(self.whole_flags).difference(self.options.get("flags", ()))


class Presence(NamedTuple):
    """A process has the session open."""

    busy: bool
    process: Process | None = None
    address: str | None = None  # Where it takes messages.


class Question(NamedTuple):
    """A one-shot call to the model, without tools."""

    instructions: str
    schema: Json
    folder: str  # For files that the call needs. It is in no project.


class Call(NamedTuple):
    argv: list[str]
    cwd: str
    env: Env


def user_folder(env: Env, variable: str, *default: str) -> str:
    return env.get(variable) or os.path.join(env.get("HOME") or os.path.expanduser("~"), *default)


class Agent(ABC):
    name: str
    title: str
    tested_version: str
    id_variable: str  # In the environment of the commands that it runs.
    rules_go: str  # Completes "To allow that, add …".
    bounds: bytes  # A pattern that the transcript's lines with a `begin` or an `end` match.
    leftovers: tuple[
        str, ...
    ] = ()  # Variables that it sets for its commands, and that would mislead a new one.
    patience: Env = MappingProxyType({})  # Variables that make a headless turn wait for its MCP servers.
    only_in_transcript: tuple[str, ...] = ()  # Kinds of step that its headless output lacks.
    # The options that `granted_in_transcript` takes the place of, with their arities.
    recorded_options: Mapping[str, str] = MappingProxyType({})

    def identify(self, process: Process, env: Env) -> str | None:
        """The id of the session for which `process`, if it is this agent, runs a command that has `env`."""
        return env.get(self.id_variable) if process.is_named(self.name) else None

    @abstractmethod
    def transcript(self, conversation: Conversation) -> str | None: ...

    @abstractmethod
    def read_transcript(self, record: Json) -> list[Json]: ...

    @abstractmethod
    def read_output(self, record: Json) -> list[Json]:
        """The steps in one line of a headless run's output."""

    def read_stderr(self, text: str) -> list[Json]:
        return []

    def last_bound(self, conversation: Conversation, floor: int = 0, *kinds: str) -> tuple[int, Json] | None:
        """The transcript's last `begin` or `end`, or its last of `kinds`, with where its line starts."""
        for offset, line in transcript.backwards(self.transcript(conversation), self.bounds, floor):
            for step in reversed(steps_of(line, self.read_transcript)):
                if step["kind"] in (kinds or ("begin", "end")):
                    return offset, step
        return None

    @abstractmethod
    def presence(self, conversation: Conversation) -> Presence | None:
        """None if the session is closed. This is called often, so it must be quick."""

    async def route(self, conversation: Conversation, prompt: str) -> Route:
        """`prompt` is empty while the message is still queued."""
        presence = self.presence(conversation)
        return "headless" if not presence else "wait" if presence.busy else "terminal"

    @abstractmethod
    async def hand_over(self, conversation: Conversation, prompt: str, run: RunCommand) -> None:
        """Give the prompt to the open session. Only the transcript will tell whether it arrived."""

    @abstractmethod
    def headless(self, conversation: Conversation, route: Route) -> list[str]:
        """The arguments for one turn whose prompt is on stdin."""

    @abstractmethod
    def granted_by_process(self, process: Process, env: Env) -> Json:
        """The session's options that the agent's command line and environment set. They hold no secret."""

    def whole_flags(self, process: Process) -> list[str]:
        """The `flags` of `granted_by_process`, with what was left out because it may be secret."""
        return []

    @abstractmethod
    def granted_in_transcript(self, conversation: Conversation) -> Json:
        """The session's options as the agent last recorded them."""

    def is_narrowed(self, settings: list[str], earlier: list[str]) -> bool:
        """Whether a person has chosen fewer rights, between two `settings` of `granted_in_transcript`."""
        return False

    def sandbox_rules(self, conversation: Conversation) -> SandboxRules | None:
        """What its shell commands may do, or None if they have no sandbox."""
        return None

    def give_commands(self, conversation: Conversation, variables: Env, file: str) -> Call:
        """The arguments and variables with which a turn sets `variables` for its shell commands only.

        It may write `file`. An agent with `sandbox_rules` must have this too.
        """
        raise NotImplementedError

    def withholds_from_servers(self, conversation: Conversation) -> bool:
        """Whether its shell commands get all of its environment, while its MCP servers do not."""
        return False

    @abstractmethod
    def login_variables(self, env: Env, arguments: Sequence[str] = ()) -> Iterable[str]:
        """The variables that could hold its login."""

    @abstractmethod
    def ask(self, conversation: Conversation, question: Question) -> Call:
        """The call, without the program's name, that answers the question about the text on stdin."""

    def read_answer(self, stdout: str) -> str:
        return stdout
