"""opencode: monitord's plugin while it is open, `opencode run --session` once it is closed.

The plugin (monitord/install/opencode.js) keeps these in `shared_folder`:

    journals/<session>.jsonl          the session's turns, in the format of `opencode run --format json`
    open/<instance>/state.json        {"pid", "directory", "sessions": {<session>: "idle" or "busy"}}
    open/<instance>/<session>.prompt  put there by the daemon; the plugin removes it and starts the turn
"""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import anyio
import orjson

from monitord.agents import processes, transcript
from monitord.agents.agent import (
    Agent,
    Call,
    Conversation,
    Env,
    Presence,
    Question,
    Route,
    RunCommand,
    Undelivered,
    user_folder,
)
from monitord.agents.processes import Process
from monitord.agents.steps import passing_status, steps_of
from monitord.paths import replace_file
from monitord.sessions.model import Json

_PICKUP_WITHIN = 20.0
_JUDGE = "monitord-judge"


def config_folder(env: Env) -> str:
    return os.path.join(user_folder(env, "XDG_CONFIG_HOME", ".config"), "opencode")


def shared_folder(env: Env) -> str:
    return os.path.join(user_folder(env, "XDG_STATE_HOME", ".local", "state"), "opencode", "monitord")


def has_credentials(env: Env) -> bool:
    stored = os.path.join(user_folder(env, "XDG_DATA_HOME", ".local", "share"), "opencode", "auth.json")
    return transcript.size(stored) > len("{}\n")


def _rule(permission: str, pattern: str) -> str:
    return orjson.dumps({permission: {pattern: "allow"}}).decode()


def _tool(part: Json) -> list[Json]:
    state = part["state"]
    error, given = state.get("error") or "", state.get("input", {})
    steps = [
        {"kind": "tool", "name": part["tool"], "input": given},
        {"kind": "result", "text": error or state.get("output", ""), "isError": bool(error)},
    ]
    if "has specified a rule" in error:
        steps.append({"kind": "denied", "rule": _rule(part["tool"], given.get("command", "*"))})
    return steps


def _error(error: Json) -> Json:
    name, data = error.get("name"), error.get("data") or {}
    if name == "MessageAbortedError":
        return {"kind": "error", "text": "it was interrupted"}
    passing = name == "ProviderAuthError" or (name == "APIError" and passing_status(data.get("statusCode")))
    return {"kind": "error", "text": data.get("message") or str(name), "passing": passing}


def _settings(record: Json) -> list[Json]:
    model = f"{record['model']['providerID']}/{record['model']['modelID']}"
    effort = [f"--variant={variant}"] if (variant := record["model"].get("variant")) else []
    return [
        {"settings": [f"--agent={record['agent']}", f"--model={model}", *effort], "cwd": record["directory"]}
    ]


class Opencode(Agent):
    name = "opencode"
    title = "opencode"
    tested_version = "1.19.6"
    id_variable = "OPENCODE_SESSION_ID"
    rules_go = 'the rule to "permission" in opencode.json'
    bounds = rb'"type":"(?:begin|idle)"'
    leftovers = ("AGENT",)

    def transcript(self, conversation: Conversation) -> str | None:
        return os.path.join(shared_folder(conversation.env), "journals", f"{conversation.id}.jsonl")

    def read_transcript(self, record: Json) -> list[Json]:
        match record["type"]:
            case "begin":
                return [{"kind": "begin"}]
            case "prompt":
                return [{"kind": "prompt", "text": record["text"]}]
            case "idle":
                return [{"kind": "end"}]
        return self.read_output(record)

    def read_output(self, record: Json) -> list[Json]:
        part = record.get("part", {})
        match record["type"]:
            case "step_start":
                return [{"kind": "conversation", "id": record["sessionID"]}]
            case "text":
                return [{"kind": "text", "text": part["text"]}]
            case "tool_use":
                return _tool(part)
            case "step_finish":
                tokens, cache = part["tokens"], part["tokens"]["cache"]
                read, written = (
                    tokens["input"] + cache["read"] + cache["write"],
                    tokens["output"] + tokens["reasoning"],
                )
                usage = {"inputTokens": read, "cachedTokens": cache["read"], "outputTokens": written}
                return [{"kind": "usage", **usage, "costUsd": part["cost"]}]
            case "error":
                return [_error(record["error"])]
        return []

    def read_stderr(self, text: str) -> list[Json]:
        asked = re.findall(r"permission requested: (\S+) \((.*)\); auto-rejecting", text)
        return [{"kind": "denied", "rule": _rule(permission, pattern)} for permission, pattern in asked]

    def presence(self, conversation: Conversation) -> Presence | None:
        # A terminal tells its plugins nothing when it opens a session, so any one in the directory may show this
        # one. That guess is not made where it could give the session other permissions than its own.
        may_guess = conversation.options.get("adopted") and not conversation.options.get("variables")
        found = []
        for path in glob.glob(glob.escape(shared_folder(conversation.env)) + "/open/*/state.json"):
            with suppress(OSError, ValueError), open(path, "rb") as file:
                state = orjson.loads(file.read())
                status = state["sessions"].get(conversation.id)
                if not (status or state["directory"] == conversation.cwd):
                    continue
                if not (
                    process := processes.still(self.name, state["pid"], os.fstat(file.fileno()).st_mtime)
                ):
                    continue
                headless = "run" in process.argv and {"-i", "--interactive"}.isdisjoint(process.argv)
                named = conversation.id in process.argv
                if status or named or (may_guess and not headless and "--auto" not in process.argv):
                    presence = Presence(headless or status == "busy", process, os.path.dirname(path))
                    found.append(((presence.busy, bool(status), named), presence))
        return max(found, key=lambda ranked: ranked[0])[1] if found else None

    async def hand_over(self, conversation: Conversation, prompt: str, run: RunCommand) -> None:
        if not (presence := self.presence(conversation)):
            raise Undelivered("its opencode has just closed")
        path = f"{presence.address}/{conversation.id}.prompt"
        replace_file(path, prompt.encode())
        try:
            with anyio.move_on_after(_PICKUP_WITHIN):
                while os.path.exists(path):
                    await anyio.sleep(0.05)
        finally:
            taken = True
            with suppress(FileNotFoundError):
                os.unlink(path)  # Whoever removes the file has the message.
                taken = False
        if not taken:
            raise Undelivered("it is open in an opencode whose monitord plugin does not answer")

    def headless(self, conversation: Conversation, route: Route) -> list[str]:
        resume = ["--session", conversation.id] if conversation.id else []
        return ["run", *conversation.arguments, "--format", "json", *resume]

    def granted_by_process(self, process: Process, env: Env) -> Json:
        kept = {name: env[name] for name in ("OPENCODE_PERMISSION",) if name in env}
        with suppress(ValueError, LookupError, TypeError):  # The rest of it may hold keys.
            permission = orjson.loads(env["OPENCODE_CONFIG_CONTENT"])["permission"]
            kept["OPENCODE_CONFIG_CONTENT"] = orjson.dumps({"permission": permission}).decode()
        return {"flags": ["--auto"] if "--auto" in process.argv else [], "variables": kept}

    def granted_in_transcript(self, conversation: Conversation) -> Json:
        for _, line in transcript.backwards(self.transcript(conversation), rb'"type":"prompt"'):
            for found in steps_of(line, _settings):
                return found
        return {}

    def login_variables(self, env: Env, arguments: Sequence[str] = ()) -> Iterable[str]:
        """Those that its config names, or with neither those nor a stored login, any provider's key."""
        named = []
        for path in (
            env.get("OPENCODE_CONFIG", ""),
            *glob.glob(glob.escape(config_folder(env)) + "/*.json*"),
        ):
            with suppress(OSError), open(path, errors="replace") as file:
                named += re.findall(r'"apiKey"\s*:\s*"\{env:(\w+)\}', file.read())
        if named or has_credentials(env):
            return named
        return [name for name in env if name.endswith("_API_KEY")]

    def ask(self, conversation: Conversation, question: Question) -> Call:
        schema = orjson.dumps(question.schema).decode()
        prompt = f"{question.instructions}\n\nReply with only JSON of this schema: {schema}"
        config: Json = {}
        with suppress(ValueError):
            config = orjson.loads(conversation.env.get("OPENCODE_CONFIG_CONTENT", "{}"))
        # An agent's own permissions beat the global ones, so the judge is an agent of its own.
        config["agent"] = {_JUDGE: {"mode": "primary", "prompt": prompt, "permission": {"*": "deny"}}}
        env = {"OPENCODE_DB": ":memory:", "OPENCODE_CONFIG_CONTENT": orjson.dumps(config).decode()}
        models = processes.options(["opencode", *conversation.arguments], {"--model": "1", "-m": "1"})
        argv = ["run", "--pure", "--title", _JUDGE, "--agent", _JUDGE, *(models[-1] if models else ())]
        return Call(argv, conversation.cwd, {**conversation.env, **env})
